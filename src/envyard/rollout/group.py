"""Playing and scoring the rollouts of one task, for evaluation, training, `check` and `rescore` alike."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

from msgspec import Struct
from msgspec.structs import replace

from envyard.core.policy import Policy
from envyard.core.types import EnvError, Failure, Rollout, Task, stop_on_bad_input
from envyard.policies.scripted import ReplayDiverged, ReplayPolicy
from envyard.rollout.blocking import together
from envyard.rollout.loop import LiveRollout
from envyard.runs.journal import InPlay, Journal, Saved
from envyard.runs.store import Key
from envyard.util.errors import UsageError
from envyard.util.plain import derive_seed, digest, dumps
from envyard.workers.handle import Handle


class Group(Struct):
    """`size` rollouts of a task, or of the `Failure` to make one. `number` is their example id."""

    handle: Handle
    task: Task | Failure
    size: int
    number: int = 0
    seed: int | None = None
    journal: Journal | None = None
    paid: dict[Key, InPlay | Rollout] = {}  # each rollout that has had a reply
    slot: Callable[[], AbstractAsyncContextManager[object]] = nullcontext  # held while an episode plays
    _held: dict[int, LiveRollout] = {}

    async def play_all(self, policies: Sequence[Policy]) -> list[Rollout]:
        """Play one rollout for each policy, side by side. Raises any `UsageError` that one of them met."""
        finished = await together(self.play(index, policy) for index, policy in enumerate(policies))
        rollouts = [rollout for each in finished for rollout in each]
        for rollout in rollouts:
            stop_on_bad_input(rollout.error)
        return rollouts

    async def play(self, index: int, policy: Policy | None, saved: Saved | None = None) -> list[Rollout]:
        """Play one rollout, and give those that are now finished: with group rewards, none or all.

        The replies of a `saved` rollout are played again, and `policy` goes on from where they end. If they
        no longer fit, it plays anew and keeps them as an earlier attempt. With no policy, that is an error.
        """
        task = self.task
        if isinstance(task, Failure):
            failed = Rollout(example_id=self.number, rollout_index=index, error=task, stop_condition="error")
            return [replace(saved.rollout, reward=None, error=task, is_completed=False) if saved else failed]
        seed = None if self.seed is None else derive_seed(self.seed, self.number, index)
        if policy is None:
            assert saved is not None
            play = await self._replay(task, saved.rollout)
        elif resumed := saved and await self._resume(task, index, saved, policy, seed):
            play = resumed
        else:
            play = self._start(task, index)
            if saved:
                play.supersede(saved.rollout)
            async with self.slot():
                await play.run(policy, seed)
        if not self.handle.description.has_group_rewards:
            return [play.record(self.number, index)]
        self._held[index] = play
        if self.journal and play.score and _is_costly_to_replay(play):  # it cannot be graded again for free
            self.journal.note((self.number, index), play, play.score)
        if len(self._held) < self.size:
            return []
        plays = dict(sorted(self._held.items()))
        await score_group(self.handle, list(plays.values()))
        return [play.record(self.number, index) for index, play in plays.items()]

    def forget(self, finished: list[Rollout]) -> None:
        """Drop saved rollouts from the journal, unless an error means that their group is scored again."""
        are_needed = any(map(_is_costly_to_replay, self._held.values())) and any(r.error for r in finished)
        for rollout in finished:
            self.paid.pop((self.number, rollout.rollout_index), None)
            if self.journal and not are_needed:
                self.journal.forget((self.number, rollout.rollout_index))

    def _start(self, task: Task, index: int, old: Rollout | None = None) -> LiveRollout:
        play, journal = LiveRollout(self.handle, task), self.journal

        def keep() -> None:
            if not old or _has_more(play, old):
                self.paid[self.number, index] = play
                if journal:
                    journal.note((self.number, index), play, at_once=_is_costly_to_replay(play))

        play.on_reply = keep
        return play

    async def _resume(
        self, task: Task, index: int, saved: Saved, policy: Policy, seed: int | None
    ) -> LiveRollout | None:
        """Go on from a saved rollout. Gives None if its replies no longer fit."""
        old = saved.rollout
        play = self._start(task, index, old)
        play.follow(old)
        if saved.score and old.task_digest == digest(task):
            play.restore(old)
            play.score = saved.score
            return play
        if not (_may_replay(play, old) or (old.offline and play.description.deterministic)):
            return None
        await play.run(ReplayPolicy(old, False, then=policy), seed)
        if play.error and play.error.is_a(ReplayDiverged):
            return None
        if play.error and len(play.transcript.turns) < len(old.turns):
            play.restore(old)  # the error's line will replace the old one, and must not lose its replies
        play.helper_log.keep_unused()
        return play

    async def _replay(self, task: Task, saved: Rollout) -> LiveRollout:
        play = LiveRollout(self.handle, task)
        if not _may_replay(play, saved):
            raise UsageError("The run cannot be replayed: its episodes have several turns, in a workspace.")
        play.helper_log.remember(saved.helper_calls or ())
        await play.run(ReplayPolicy(saved, play.description.single_turn))
        forfeited = "forfeit" in (saved.stop_condition, play.transcript.stop_condition)
        if play.score and not forfeited and dumps(play.transcript.completion) != dumps(saved.completion):
            play.score = None
            play.error = Failure(ReplayDiverged.__name__, "It ends otherwise than recorded.")
        return play


def _has_more(play: LiveRollout, saved: Rollout) -> bool:
    """Whether it has got past a saved rollout, whose replies must not be written over until then."""
    turns, calls = len(play.transcript.turns), play.helper_log.calls
    is_new = bool(calls) and all(calls[-1].key != call.key for call in saved.helper_calls or ())
    return turns > len(saved.turns) or (turns == len(saved.turns) and is_new)


def _is_costly_to_replay(play: LiveRollout) -> bool:
    """Whether replaying it is forbidden, or takes a workspace."""
    return not play.description.deterministic or play.recorder.irreversible


def _may_replay(play: LiveRollout, saved: Rollout) -> bool:
    return play.description.is_replayable and (play.description.single_turn or not saved.irreversible)


async def score_group(handle: Handle, plays: list[LiveRollout]) -> None:
    """Add any group rewards to one task's plays. Those with errors take no part, and a forfeit stands.

    Any calls to helper models go into the first one's record.
    """
    members = [play for play in plays if play.score and play.transcript.stop_condition != "forfeit"]
    if not members or not members[0].description.has_group_rewards:
        return
    try:
        own = [play.score for play in members if play.score]
        first, transcripts = members[0], [play.transcript for play in members]
        final = await handle.owner(first.task).score_group(first.task, transcripts, own, first.helper_log)
    except EnvError as error:
        for play in members:
            play.score, play.error = None, error.failure
    else:
        for play, score in zip(members, final, strict=True):
            play.score = score
