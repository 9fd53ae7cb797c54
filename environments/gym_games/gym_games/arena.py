"""TextArena's single-player games."""

from collections.abc import Callable
from functools import partial
from typing import Any

import envyard as ey

NEED_A_HOSTED_MODEL = ("GuessWho", "TwentyQuestions")


class Arena:
    """TextArena pays once, at the end."""

    def __init__(self, game_id: str, **kwargs: Any) -> None:
        import textarena

        try:
            self.env = textarena.make(game_id, **kwargs)
        except (ImportError, LookupError, TypeError) as error:
            raise ey.UsageError(f"{game_id} cannot be made: {error}") from None
        self.reward = 0.0

    def reset(self, seed: int | None = None) -> str:
        try:
            self.env.reset(num_players=1, seed=seed)
        except AssertionError as error:
            raise ey.UsageError(f"{self.env.env_id} cannot be played alone: {error}") from None
        return self.news()

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        done, info = self.env.step(action)
        if done:
            self.reward = float(self.env.close()[0][0])
        return self.news(), self.reward, done, False, info

    def news(self) -> str:
        """TextArena's wrappers repeat the whole game each turn; a chat needs only what is new."""
        said = self.env.state.get_current_player_observation()
        return "\n".join(str(text) for _, text, kind in said if kind.name != "PLAYER_ACTION") or "Go on."

    def has_won(self) -> bool:
        return self.reward >= 1


def ids() -> list[str]:
    from textarena.envs.registration import ENV_REGISTRY

    return [game_id for game_id in ENV_REGISTRY if not game_id.endswith(("-raw", "-train"))]


def find(name: str) -> tuple[Callable[..., Any], float] | None:
    if name.startswith(NEED_A_HOSTED_MODEL):
        raise ey.UsageError(
            f"{name} calls a hosted model as its game master, so its rewards cannot be repeated."
        )
    return (partial(Arena, name), -1.0) if name in ids() else None
