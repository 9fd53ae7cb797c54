"""Any module in open-instruct. Its rows come from `envyard dataset --trainer open-instruct`.

`python -m envyard.bridges.open_instruct` is `grpo_fast.py` with the environment registered.
"""

import runpy
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar

from open_instruct.environments.base import BaseEnvConfig, StepResult, TextRLEnvironment
from openenv.core.env_server.types import State

from envyard.bridges.shared.text_episode import TextEpisode, metrics_of, start
from envyard.bridges.shared.tickets import Ticket
from envyard.core.types import EnvError
from envyard.rollout.blocking import await_in_background
from envyard.util.messages import Message
from envyard.util.plain import digest, json_safe
from envyard.util.text import log

__all__ = ["EnvyardEnv", "EnvyardEnvConfig", "register"]


class EnvyardEnv(TextRLEnvironment):  # type: ignore[misc]
    """Plays the rows' episodes, one after another. The last step carries the episode's reward."""

    config_name = "envyard"

    def __init__(self, **kwargs: Any) -> None:
        self._play: TextEpisode | None = None
        self._failed = False

    async def _reset(
        self, ticket: str | None = None, opening: str | None = None, **kwargs: Any
    ) -> StepResult:
        if self._play:  # open-instruct does not say when it cuts an episode short
            await await_in_background(self._play.close())
        self._play, self._failed = None, False
        self._play, messages = await await_in_background(start(Ticket.read(ticket)))
        if opening not in (None, digest(messages)):
            log.warning(
                "Task %s opens otherwise than its row, which the model sees. Write the dataset again.",
                self._play.play.task.id,
            )
        return StepResult(result=_joined(messages))

    async def text_step(self, text: str) -> StepResult:
        if self._play is None:
            raise RuntimeError("The episode is not open. Call reset first.")
        try:
            messages = await await_in_background(self._play.step(text))
        except EnvError as error:  # if this raised, the trainer would show the model its text and step on
            self._failed = True
            log.warning("The environment failed: %s", error.failure.traceback or error)
            return StepResult(done=True, metadata={"error": str(error)})
        score = self._play.score
        return StepResult(result=_joined(messages), reward=score.reward if score else 0.0, done=bool(score))

    def get_metrics(self) -> dict[str, float]:
        return metrics_of(self._play) | {"failed": float(self._failed)}

    def state(self) -> State:
        play = self._play.play if self._play else None
        return State(episode_id=play.task.id, step_count=len(play.transcript.turns)) if play else State()


def _joined(messages: list[Message]) -> str:
    return str(json_safe("\n\n".join(message["content"] for message in messages)))


@dataclass
class EnvyardEnvConfig(BaseEnvConfig):  # type: ignore[misc]
    """Has no settings of its own: each row's `env_config` names its module and its task."""

    tool_class: ClassVar[type[EnvyardEnv]] = EnvyardEnv


def register() -> None:
    """Make the `env_name` "envyard" known. Call it before the trainer makes its pools."""
    import_module("open_instruct.environments.tools.tools").TOOL_REGISTRY["envyard"] = EnvyardEnvConfig


if __name__ == "__main__":
    import_module("envyard.bridges.open_instruct").register()  # under the name that Ray's actors can import
    runpy.run_module("open_instruct.grpo_fast", run_name="__main__", alter_sys=True)
