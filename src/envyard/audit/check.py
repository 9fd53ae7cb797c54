"""Runs every check over a sample of an environment's tasks."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

from msgspec.structs import replace

from envyard.audit import contents, rewards
from envyard.audit.cheats import Solution
from envyard.audit.evidence import Evidence
from envyard.audit.probes import Finding, Prober
from envyard.audit.sampling import TaskSample, by_tag, read_sample, spread
from envyard.core.errors import UsageError
from envyard.core.types import EnvError
from envyard.modules.find import find
from envyard.rollout.blocking import together
from envyard.rollout.opening import open_environment
from envyard.rollout.settings import EnvSpec
from envyard.workers.handle import Handle
from envyard.workers.helpers import Helpers

_IN_FLIGHT = 16
_TASKS_PLAYED = 320  # in all, with 4 to 16 for each tag


class Report(NamedTuple):
    findings: list[Finding]
    tasks: int
    episodes: int

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)


async def check(
    env: str, args: dict[str, Any] | None, step_timeout: float, roles: dict[str, Any] | None = None
) -> Report:
    spec = EnvSpec.of(env, env_args=args, step_timeout=step_timeout, roles=roles)
    helpers = Helpers(spec.roles, shared={})  # or a helper's chance would look like a reward that varies
    async with AsyncExitStack() as stack:
        here = await stack.enter_async_context(open_environment(spec, "eval", helpers=helpers))
        split = "eval" if "eval" in here.description.splits else here.description.splits[0]
        one_worker = replace(spec, workers=1)  # so that episodes meet
        elsewhere = await stack.enter_async_context(
            open_environment(one_worker, split, salt=1, helpers=helpers)
        )
        audit = _Audit(here, elsewhere)
        try:
            samples = [await read_sample(here, split, part) for part in here.description.parts]
        except EnvError as error:
            raise UsageError(f"{spec.env_id}: {error}") from None
        if not any(sample.tasks or sample.failures for sample in samples):
            raise UsageError(f"{spec.env_id} has no tasks to check.")
        each = max(4, min(16, _TASKS_PLAYED // max(1, sum(len(by_tag(sample)) for sample in samples))))
        found = await together(audit.of_sample(sample, each) for sample in samples)
    modules = [spec.module] if spec.module else [find(member.name) for member in spec.mix.values()]
    findings = [
        *(finding for part in found for finding in part),
        *(f for m in modules for f in contents.packaging(m)),
    ]
    return Report(sorted(findings, key=lambda finding: finding.severity), audit.tasks, audit.episodes)


class _Audit:
    def __init__(self, here: Handle, elsewhere: Handle) -> None:
        self._here, self._elsewhere = here, elsewhere
        self._places = asyncio.Semaphore(_IN_FLIGHT)
        self.tasks = self.episodes = 0

    async def of_sample(self, sample: TaskSample, each: int) -> list[Finding]:
        findings = sample.failures[:1]
        if not sample.tasks:
            return findings
        about = self._here.description.of(next(iter(sample.tasks.values())).tags)
        solutions: list[Solution] = []
        for indices in by_tag(sample):
            tasks = [sample.tasks[index] for index in spread(indices, each)]
            seen = Evidence(Prober(self._here, self._places), tasks)
            await seen.gather()
            findings += (finding for each_check in rewards.CHECKS for finding in each_check(seen))
            findings += contents.answer_in_prompt([sample.tasks[index] for index in indices])
            solutions += seen.solutions.values()
            if about.deterministic:
                played = [s.probe for s in seen.solutions.values()] + seen.scored("the format alone")[:4]
                findings += await rewards.same_rewards(Prober(self._elsewhere, self._places), played)
            self.tasks += len(tasks)
            self.episodes += sum(map(len, seen.probes.values()))
        if about.deterministic:
            findings += await rewards.same_tasks(self._elsewhere, sample)
        findings += contents.one_answer_fits_all(sample, solutions, about.single_turn)
        findings += contents.duplicates(sample, about.single_turn)
        if sample.split != "train" and "train" in about.splits and (sample.size or len(about.parts) == 1):
            try:
                training = await read_sample(self._here, "train", sample.part)
                findings += contents.overlap(sample, training, about.single_turn)
            except (EnvError, UsageError) as error:
                detail = f"The training set could not be read, so it went unchecked: {error}"
                findings.append(Finding("overlap", "warning", detail, "Mend that, or raise --step-timeout."))
        return findings
