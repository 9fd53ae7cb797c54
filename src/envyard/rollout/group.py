"""Playing and scoring the rollouts of one task, for evaluation, training, `check` and `rescore` alike."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field

from envyard.core.plain import derive_seed, dumps
from envyard.core.types import EnvError, Failure, Rollout, Task, stop_on_bad_input
from envyard.policies.base import Policy
from envyard.policies.scripted import ReplayDiverged, ReplayPolicy
from envyard.rollout.blocking import together
from envyard.rollout.loop import LiveRollout
from envyard.workers.handle import Handle


@dataclass(slots=True)
class Group:
    """`size` rollouts of a task, or of the `Failure` to make one. `number` is their example id."""

    handle: Handle
    task: Task | Failure
    size: int
    number: int = 0
    seed: int | None = None
    slot: Callable[[], AbstractAsyncContextManager[object]] = nullcontext  # held while an episode is played
    knows_contexts: bool = False  # whether saved rollouts are sure to record what each turn was shown
    _held: dict[int, LiveRollout] = field(default_factory=dict)

    async def play_all(self, policies: Sequence[Policy]) -> list[Rollout]:
        """One rollout for each policy, side by side. Raises the `UsageError` that any of them met."""
        finished = await together(self.play(index, policy) for index, policy in enumerate(policies))
        rollouts = [rollout for each in finished for rollout in each]
        for rollout in rollouts:
            stop_on_bad_input(rollout.error)
        return rollouts

    async def play(self, index: int, policy: Policy | None, saved: Rollout | None = None) -> list[Rollout]:
        """Play one rollout, and give those that are now finished: with group rewards, none or all.

        The replies of a `saved` rollout are played again. If they no longer fit, `policy` plays anew.
        """
        task = self.task
        if isinstance(task, Failure):
            return [Rollout(example_id=self.number, rollout_index=index, error=task, stop_condition="error")]
        async with self.slot():
            play = await self._replay(task, saved, must=policy is None) if saved else None
            if play is None:
                assert policy is not None
                play = LiveRollout(self.handle, task)
                await play.run(
                    policy, None if self.seed is None else derive_seed(self.seed, self.number, index)
                )
        if not self.handle.description.has_group_rewards:
            return [play.record(self.number, index)]
        self._held[index] = play
        if len(self._held) < self.size:
            return []
        plays = dict(sorted(self._held.items()))
        await score_group(self.handle, list(plays.values()))
        return [play.record(self.number, index) for index, play in plays.items()]

    async def _replay(self, task: Task, saved: Rollout, must: bool) -> LiveRollout | None:
        """None if the saved replies do not serve. Where they `must`, that is the rollout's error."""
        play = LiveRollout(self.handle, task)
        if not (must or play.about.is_replayable):
            return None
        await play.run(ReplayPolicy(saved, must and play.about.single_turn, self.knows_contexts))
        if not must:
            return None if play.error and play.error.is_a(ReplayDiverged) else play
        forfeited = "forfeit" in (saved.stop_condition, play.transcript.stop_condition)
        if play.score and not forfeited and dumps(play.transcript.completion) != dumps(saved.completion):
            play.score, play.error = (
                None,
                Failure(ReplayDiverged.__name__, "It ends otherwise than recorded."),
            )
        return play


async def score_group(handle: Handle, plays: list[LiveRollout]) -> None:
    """Add any group rewards to one task's plays. Those with errors take no part, and a forfeit stands."""
    members = [play for play in plays if play.score and play.transcript.stop_condition != "forfeit"]
    if not members or not members[0].about.has_group_rewards:
        return
    try:
        own = [play.score for play in members if play.score]
        final = await handle.score_group(members[0].task, [play.transcript for play in members], own)
    except EnvError as error:
        for play in members:
            play.score, play.error = None, error.failure
    else:
        for play, score in zip(members, final, strict=True):
            play.score = score
