"""One policy plays one episode. Evaluating, training and re-scoring all come through here."""

from collections.abc import Awaitable
from time import perf_counter

from envyard.core.errors import UsageError
from envyard.core.plain import derive_seed
from envyard.core.types import Failure, Reply, Rollout, Score, Span, Step, T, Task, Timing, Transcript
from envyard.policies.base import ContextOverflow, Policy, Request
from envyard.workers.calls import EnvError
from envyard.workers.handle import Handle


class Play:
    """A rollout in the making. After `run` it has a `score` or an `error`, never a made-up zero."""

    def __init__(self, handle: Handle, task: Task) -> None:
        self.task = task
        self.transcript = Transcript(task.prompt)
        self.score: Score | None = None
        self.error: Failure | None = None
        self._about = handle.description
        self._session = handle.session(task)
        self._opening = Step()
        self._seconds = self._model_seconds = 0.0

    async def run(self, policy: Policy, seed: int | None = None) -> None:
        """Raises only `UsageError`: that the policy can play no episode at all."""
        began = perf_counter()
        try:
            await self._converse(policy, seed)
            score = await self._on_the_model(self._session.score(self.transcript.stop_condition))
            self.score = score if self._about.forfeit_reward is None else score + Score(0.0, {"forfeit": 0.0})
        except _Forfeit as forfeit:
            self.score = forfeit.score
            self.transcript.end("forfeit")
        except UsageError:
            raise
        except Exception as error:
            self.error = error.failure if isinstance(error, EnvError) else Failure.of(error)
            self.transcript.stop_condition = self.transcript.stop_condition or "error"
        finally:
            self._session.close()
            self._seconds = perf_counter() - began

    async def _converse(self, policy: Policy, seed: int | None) -> None:
        session = self._session
        step = self._opening = await session.reset()
        transcript = self.transcript = Transcript(step.messages)
        while not step.done:
            turn = len(transcript.turns)
            messages = step.context or transcript.prompt + transcript.completion
            # One seed for every turn would draw the same noise each time.
            turn_seed = derive_seed(seed, turn) if turn and seed is not None else seed
            try:
                reply = await self._ask(
                    policy, Request(messages, self._opening.tools, step.prefill, turn_seed, session.oracle)
                )
            except ContextOverflow:
                if not turn:  # the model never got to speak
                    raise
                transcript.end("context_overflow")
                return
            step = Step(terminated=self._about.single_turn)  # what the record shows if the step fails
            try:
                step = await self._on_the_model(session.step(reply))
            finally:
                transcript.add(reply, step)

    async def _ask(self, policy: Policy, request: Request) -> Reply:
        began = perf_counter()
        try:
            return await policy.act(request)
        finally:
            self._model_seconds += perf_counter() - began

    async def _on_the_model(self, call: Awaitable[T]) -> T:
        """Await a call that handles the model's words, so that breaking it is the model's doing."""
        try:
            return await call
        except EnvError as error:
            about = self._about
            if not error.exhausted or about.forfeit_reward is None:
                raise
            metrics = about.forfeit_metrics | {"forfeit": 1.0}
            raise _Forfeit(Score(about.forfeit_reward, metrics, {"forfeit": str(error)})) from None

    def record(self, example_id: int, rollout_index: int) -> Rollout:
        rollout = Rollout.of(self.task, self.transcript, self.score, self._opening.tools)
        rollout.example_id, rollout.rollout_index, rollout.error = example_id, rollout_index, self.error
        waited = self._model_seconds
        rollout.timing = Timing(self._seconds, Span(waited), Span(self._seconds - waited))
        return rollout


class _Forfeit(Exception):
    def __init__(self, score: Score) -> None:
        self.score = score


async def score_group(handle: Handle, plays: list[Play]) -> None:
    """Add group rewards to one task's plays. Those with errors take no part, and a forfeit stands."""
    members = [play for play in plays if play.score and play.transcript.stop_condition != "forfeit"]
    if not members:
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
