"""An open environment, in which the model that is being trained plays whole groups."""

from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from msgspec.structs import replace

from envyard.core.errors import UsageError
from envyard.core.plain import derive_seed
from envyard.core.types import EnvError, Failure, Rollout, Task, never_played, stop_on_bad_input
from envyard.evaluation import settings
from envyard.evaluation.options import Options
from envyard.policies.base import Policy
from envyard.policies.tape import WINDOWED, Generate, Tape
from envyard.rollout.blocking import wait_for
from envyard.rollout.loop import Play, score_group
from envyard.rollout.opening import open_environment
from envyard.rollout.scheduler import summarize, together
from envyard.runs.envlog import EnvLog
from envyard.runs.secrets import Secrets
from envyard.runs.store import RunFolder
from envyard.runs.summary import Summary, Tally
from envyard.train.config import Playing
from envyard.train.lockstep import Lockstep


class Row(NamedTuple):
    """A rollout, with its tokens if it was played for training."""

    rollout: Rollout
    prompt_ids: list[int] = []
    completion_ids: list[int] = []
    mask: list[int] = []
    logprobs: list[float] = []

    @classmethod
    def of(cls, rollout: Rollout, policy: Policy) -> "Row":
        if isinstance(policy, Tape):
            return cls(rollout, policy.prompt_ids, policy.completion_ids, policy.mask, policy.logprobs)
        return cls(rollout)


class Arena:
    def __init__(self, env: str, options: Options, config: Playing) -> None:
        shared = Options(
            seed=config.seed,
            workers=config.workers,
            step_timeout=config.step_timeout,
            memory_limit=config.memory_limit,
            ray=config.ray,
        )
        self.run, module = settings.new_run(env, "local:", shared | options)
        self.secrets = Secrets.of(self.run)
        self.env_log = EnvLog(self.secrets, keep=True)
        self._stack = AsyncExitStack()
        try:
            self.handle = wait_for(open_environment(self.run, module, self._stack, self.env_log.write))
            settings.check_against(self.run, self.handle.description)
            wait_for(settings.count_tasks(self.run, self.handle))
        except BaseException as error:
            self.close()
            if isinstance(error, EnvError):
                raise UsageError(f"{self.run.env_id}: {error}") from None
            raise

    def close(self) -> None:
        wait_for(self._stack.aclose())

    def refuse_windows(self) -> None:
        """Open one episode, so that this is said before a model is loaded."""

        async def first_step() -> None:
            task = await self.handle.task(self.run.split, 0)
            play = Play(self.handle.serving(task), task)
            try:
                if (await play.reset()).context:
                    raise UsageError(WINDOWED)
            finally:
                play.close()

        try:
            wait_for(first_step())
        except EnvError as error:  # any other failure may be that one task's alone
            stop_on_bad_input(error.failure)

    async def play_group(
        self, task: Task | Failure, number: int, lockstep: Lockstep, player: Callable[[Generate], Policy]
    ) -> list[Row]:
        indices = range(self.run.rollouts_per_example)
        if isinstance(task, Failure):
            return [Row(never_played(number, index, task)) for index in indices]
        handle = self.handle.serving(task)
        plays, policies = [Play(handle, task) for _ in indices], [player(lockstep.generate) for _ in indices]

        async def play(index: int) -> None:
            async with lockstep.episode():
                await plays[index].run(policies[index], derive_seed(self.run.seed, number, index))

        await together(map(play, indices))
        if handle.description.has_group_rewards:
            await score_group(handle, plays)
        for each in plays:
            stop_on_bad_input(each.error)
        return [Row.of(plays[index].record(number, index), policies[index]) for index in indices]

    def save(self, path: Path, groups: list[list[Rollout]], began: float, **fields: Any) -> Summary:
        """Write the groups as an ordinary run, whose metadata has these fields."""
        run = replace(self.run, num_examples=len(groups), has_eval_runner=False, **fields)
        rollouts = [replace(each, example_id=at) for at, group in enumerate(groups) for each in group]
        tally = Tally(len(groups), run.rollouts_per_example, None, self.handle.description)
        for rollout in rollouts:
            tally.add(rollout)
        summary = wait_for(summarize(tally, self.handle))
        with closing(RunFolder(path, new=True)) as folder:
            folder.begin(run, self.secrets)
            folder.append(rollouts)
            run.conclude(summary, monotonic() - began)
            folder.finish(run)
        return summary
