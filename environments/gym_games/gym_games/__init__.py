"""Gymnasium and TextArena games by id, and two tiny games that a small model can learn."""

from collections.abc import Callable
from functools import partial
from typing import Any

import envyard as ey
from gym_games.tiny import Lamp, Sorter

TINY: dict[str, Callable[..., Any]] = {"lamp": Lamp, "sorter": Sorter}


def find_game(name: str, max_steps: int) -> tuple[Callable[..., Any], float]:
    """The simulator, and a reward that is no better than any that it can give."""
    if name in TINY:
        return TINY[name], 0.0
    from gym_games import arena, classic

    if found := classic.find(name, max_steps) or arena.find(name):
        return found
    raise ey.UsageError.unknown("game", name, [*TINY, *classic.ids(), *arena.ids()])


def success(state: dict[str, Any]) -> bool | None:
    """Undefined for a game that does not say what winning is."""
    judge = getattr(state["sim"], "has_won", None)
    return judge() if judge else None


def oracle(state: dict[str, Any]) -> str | None:
    best = getattr(state["sim"], "best_action", None)
    return best() if best else None


@ey.entry_point
def load_environment(
    games: str | list[str] = "lamp",
    game_kwargs: dict[str, Any] | None = None,
    max_episode_steps: int = 500,
    num_train_episodes: int = 10_000,
    action_tools: bool = False,
    history_window: int | None = None,
    invalid_action_penalty: float = 0.0,
    prefill: str | None = None,
) -> ey.Environment:
    names, kwargs = [games] if isinstance(games, str) else games, game_kwargs or {}
    if len(names) == 1 and names[0] not in kwargs:
        kwargs = {names[0]: kwargs}
    for name in kwargs.keys() - set(names):
        raise ey.UsageError.unknown("game for game_kwargs", name, names)
    found = {name: find_game(name, max_episode_steps) for name in names}
    return ey.GymEnv(
        env_registry={name: partial(make, **kwargs.get(name, {})) for name, (make, _) in found.items()},
        num_train_episodes=num_train_episodes,
        max_episode_steps=max_episode_steps,
        action_tools=action_tools,
        history_window=history_window,
        invalid_action_penalty=invalid_action_penalty,
        prefill=prefill,
        levels="lamp" in names,
        rubric=ey.Rubric([success], weights=[0]),
        pass_metric="success",
        oracle=oracle,
        forfeit_reward=min((floor for _, floor in found.values()), default=0.0),
        forfeit_metrics={"success": 0.0},
    )
