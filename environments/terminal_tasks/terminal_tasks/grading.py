"""Running a task's tests, in the strongest isolation under which its own solution passes."""

import hashlib
import json
import math
import os
import shlex
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import PurePosixPath
from statistics import fmean
from time import monotonic
from typing import Any, NamedTuple

import envyard as ey
from terminal_tasks.folder import TaskFolder, cache, script

# From the strongest. In "work", a new workspace gets only the work folder and the artifacts. In "changes",
# all files stay and all processes end. "shared" is Harbor's own way.
ISOLATIONS = ("work", "changes", "shared")
VERIFIERS = {"isolated": ISOLATIONS, "shared": ISOLATIONS[2:]}

# At the top of the work folder, these would run inside a test runner. The image's own are kept.
RUNNERS = "conftest pytest _pytest pluggy iniconfig py unittest sitecustomize usercustomize".split()
HOOKS = {"pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"}


class Verdict(NamedTuple):
    """What the task's own solution showed."""

    isolation: str | None  # None if it does not pass
    seconds: float = 0.0  # that the tests took
    cause: str = ""


class Tested(NamedTuple):
    rewards: dict[str, float] | None
    said: str
    seconds: float

    @property
    def reward(self) -> float:
        """The one called so, or else the mean."""
        return self.rewards.get("reward", fmean(self.rewards.values())) if self.rewards else 0.0


class Grader:
    def __init__(self, task: TaskFolder, verifier: str) -> None:
        self.task, self._isolations = task, VERIFIERS[verifier]
        self._verdict: Verdict | None = None

    async def prepare(self) -> None:
        """Raises `InfraError` for a task that must not be scored."""
        task = self.task
        task.check()
        if self._verdict or not task.solving():
            return
        setting = repr((self._isolations, task.options.network, task.variables, sys.prefix, os.geteuid()))
        file = cache() / "verdicts" / f"{task.digest}-{hashlib.sha256(setting.encode()).hexdigest()[:8]}.json"
        try:
            verdict = Verdict(*json.loads(file.read_text()))
        except (OSError, ValueError):
            verdict = await self._try_solution()
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(verdict))
        if not verdict.isolation:
            raise task.error(
                f"is not scored, as its own solution {verdict.cause}\nTo try it again, remove {file}."
            )
        self._verdict = verdict

    async def _try_solution(self) -> Verdict:
        task = self.task
        for isolation in self._isolations:
            box = await task.start()
            try:
                solved = await box.run(task.solving() or "", timeout=min(task.agent_seconds, 3600))
                tested = await self._test(box, isolation, task.test_seconds)
            finally:
                await box.close()
            if tested.reward >= 1:
                return Verdict(isolation, tested.seconds)
        outcome = f"earns {tested.reward:g}" if tested.rewards else "gets no reward"
        offline = "" if task.options.network else " with the network off"
        return Verdict(None, cause=f"{outcome}{offline}. {solved.stderr[-300:]}{tested.said[-700:]}")

    async def grade(self, box: ey.Workspace) -> dict[str, Any]:
        verdict, seconds = self._verdict, self.task.test_seconds
        isolation = (verdict and verdict.isolation) or (
            "changes" if "changes" in self._isolations else "shared"
        )
        if verdict and isolation != "shared":  # so that tests which hang are stopped before the step is
            seconds = min(seconds, max(60, 20 * verdict.seconds))
        tested = await self._test(box, isolation, seconds)
        if verdict and not tested.rewards:
            tested = await self._test(box, isolation, seconds)
        if not (verdict or tested.rewards):
            raise self.task.error(
                f"has no solution to check it by, and its tests gave no reward. {tested.said[-700:]}"
            )
        metrics = {name: value for name, value in (tested.rewards or {}).items() if name != "reward"}
        metrics |= {"unchecked": verdict is None} | ({} if tested.rewards else {"forfeit": 1})
        return metrics | {"score": tested.reward, "isolation": isolation, "output": tested.said[-1000:]}

    async def _test(self, box: ey.Workspace, isolation: str, seconds: float) -> Tested:
        async with AsyncExitStack() as stack:
            try:
                if isolation != "shared":
                    await box.restart()
                if isolation == "work":
                    stack.push_async_callback((new := await self.task.start()).close)
                    await self._carry_work(box, box := new)
                await box.run("rm -rf /tests /logs/verifier; mkdir -p /logs/verifier")
                await box.put(self.task.folder / "tests", "/tests")
            except OSError as error:  # the agent has filled the disk, or removed what this takes
                return Tested(None, str(error), 0.0)
            began, running = monotonic(), script("/tests/test.sh", self.task.variables["verifier"])
            done = await box.run(f"cd {shlex.quote(box.workdir)}; {running} 2>&1", timeout=seconds)
            if done.timed_out:
                return Tested(None, f"{done.stdout}\nThe tests took more than {seconds:g} s.", seconds)
            return Tested(await read_rewards(box), done.stdout, monotonic() - began)

    async def _carry_work(self, old: ey.Workspace, new: ey.Workspace) -> None:
        work = "/app" if new.workdir == "/" else new.workdir
        place, originals = shlex.quote(work), {}
        listing = f"shopt -s dotglob nullglob; cd {place} 2>/dev/null && printf '%s\\0' *"

        async def hooks() -> list[str]:
            names = (await new.run(f"({listing})")).stdout.split("\0")
            return [f"{work}/{name}" for name in names if is_a_hook(name)]

        for path in await hooks():
            with suppress(OSError):  # a folder is the task's own package
                originals[path] = await new.read(path)
        own = set(await hooks()) - set(originals)
        paths = [
            work,
            *(each for each in self.task.artifacts if not PurePosixPath(work, each).is_relative_to(work)),
        ]
        for path in paths:
            await new.copy_from(old, path)
        strays = " ".join(shlex.quote(path) for path in await hooks() if path not in own)
        links = f"find {shlex.join(paths)} -type l -print0 | while read -r -d '' link; do "
        links += 'case $(readlink -m "$link") in /tests|/tests/*|/logs/*|/proc/*|/) rm "$link";; esac; done'
        await new.run(f"cd /; rm -rf {strays}; {links}")
        for path, content in originals.items():
            await new.write(path, content)


def is_a_hook(name: str) -> bool:
    module = name.partition(".")[0]
    shadows = module in RUNNERS or module in sys.stdlib_module_names
    return (
        name in HOOKS
        or name.endswith((".pth", ".dist-info", ".egg-info"))
        or (shadows and name.endswith((".py", ".pyc", ".so")))
        or name in RUNNERS
    )


async def read_rewards(box: ey.Workspace) -> dict[str, float] | None:
    """None if there is no reward file, or it holds anything but finite numbers."""
    try:
        try:
            rewards = json.loads(await box.read("/logs/verifier/reward.json"))
        except FileNotFoundError:
            rewards = {"reward": await box.read("/logs/verifier/reward.txt")}
        numbers = {name: float(value) for name, value in rewards.items()}
    except (OSError, ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        return None
    return numbers if all(map(math.isfinite, numbers.values())) else None
