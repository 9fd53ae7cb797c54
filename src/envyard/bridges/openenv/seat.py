"""One client's episodes, one after another."""

import os
from typing import Any

from envyard.bridges.openenv.catalogue import Catalogue
from envyard.bridges.openenv.protocol import Act, Action, Ask, Choice, Observation, Refusal, Reset, State
from envyard.core.plain import dumps
from envyard.core.text import log
from envyard.core.types import EnvError, Step
from envyard.rollout.loop import Play
from envyard.workers.handle import Handle


def failed(error: EnvError) -> Refusal:
    """An exception's text may quote the answer, so that goes only to the server's log."""
    log.warning("The environment failed: %s", error.failure.traceback or error)
    said = f"The environment failed ({error.failure.error}). See the server's log."
    return Refusal("EXECUTION_ERROR", said)


class Seat:
    def __init__(self, handle: Handle, catalogue: Catalogue) -> None:
        self.playing = False
        self._handle, self._catalogue = handle, catalogue
        self._play: Play | None = None
        self._episode_id: str | None = None

    async def answer(self, message: Reset | Act | Ask) -> bytes:
        """Raises `Refusal`. After one for bad input, the episode goes on."""
        try:
            if isinstance(message, Act):
                return await self._step(message.data)
            if isinstance(message, Reset):
                return await self._reset(message.data)
        except EnvError as error:
            self.leave()
            raise failed(error) from None
        return dumps({"type": "state", "data": self._state()})

    def leave(self) -> None:
        self.playing = False
        if self._play:
            self._play.close()

    def _state(self) -> State:
        if self._play is None:
            return State()
        return State(self._episode_id, len(self._play.transcript.turns), self._play.task.id, not self.playing)

    async def _reset(self, choice: Choice) -> bytes:
        task = await self._catalogue.pick(choice)
        self.leave()
        self._play = Play(self._handle, task)
        self._episode_id, self.playing = choice.episode_id or os.urandom(8).hex(), True
        step = await self._play.reset()
        return self._observation(step, None, {"task_id": task.id})

    async def _step(self, action: Action) -> bytes:
        play = self._play
        if play is None or not self.playing:
            why = "The episode has ended" if play else "This session is new, or the last one was dropped"
            raise Refusal("SESSION_ERROR", f"{why}. Call reset.")
        turns = len(play.transcript.turns)
        if action.stop and not turns:
            raise Refusal.invalid("An episode in which the model never spoke has no score.")
        step = Step(truncated=True) if action.stop else await play.step(action.reply(turns))
        if not step.done:
            return self._observation(step, 0.0)
        score = await play.finish(action.stop)
        self.leave()
        # Parting words, such as "the word was ...", are no part of the record and are not sent.
        results = [message for message in step.messages if message["role"] == "tool"]
        about = {
            "task_id": play.task.id,
            "metrics": score.metrics,
            "stop_condition": play.transcript.stop_condition,
            "is_truncated": play.transcript.is_truncated,
        }
        return self._observation(Step(results), score.reward, about)

    def _observation(self, step: Step, reward: float | None, metadata: dict[str, Any] | None = None) -> bytes:
        seen = Observation(
            step.messages, self._play.recorder.tools if self._play else [], step.prefill, step.context
        )
        data: dict[str, Any] = {"observation": seen, "reward": reward, "done": not self.playing}
        if metadata:
            data["metadata"] = metadata
        return dumps({"type": "observation", "data": data})
