"""A v1 taskset with a tool server, written for Verifiers alone."""

import verifiers.v1 as vf

__all__ = ["Lookups"]


class Secrets(vf.Toolset[vf.SharedToolsetConfig, vf.State]):
    TOOL_PREFIX = "vault"

    @vf.tool
    async def read(self, shelf: int) -> str:
        """Read what is on a shelf."""
        return f"word-{shelf * 7}"


class Lookup(vf.Task[vf.TaskData, vf.State, vf.TaskConfig]):
    @vf.reward
    async def found(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == "word-21")


class Lookups(vf.Taskset[Lookup, vf.TasksetConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Secrets(vf.SharedToolsetConfig())]

    def load(self):
        return [Lookup(vf.TaskData(prompt="What is on shelf 3?"), self.config.task)]


if __name__ == "__main__":
    Secrets.run()
