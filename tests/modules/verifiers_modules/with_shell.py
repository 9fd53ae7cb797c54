"""A v1 taskset that counts on the shell that Verifiers gives by default."""

import verifiers.v1 as vf

__all__ = ["Notes"]

READ = '# /// script\n# dependencies = ["six"]\n# ///\nimport six\nprint(open("note.txt").read(), end="")'


class Note(vf.Task):
    async def setup(self, runtime: vf.Runtime) -> None:
        await runtime.write("note.txt", b"one")

    @vf.reward
    async def edited(self, runtime: vf.Runtime) -> float:
        return float((await runtime.run_uv_script(READ)).stdout == "two three\n")


class Notes(vf.Taskset[Note]):
    def load(self):
        return [Note(vf.TaskData(prompt='Make note.txt say "two three".'), self.config.task)]
