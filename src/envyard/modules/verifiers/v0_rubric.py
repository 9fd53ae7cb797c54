"""Scoring with a v0 rubric as `vf-eval` does, except that a reward function's exception is raised."""

import inspect
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from typing import Any

import verifiers as vf

from envyard.core.types import Score

_EARLIER = "envyard_rewards"  # in a state: what each function gave while the episode was live


def leaves(rubric: Any) -> Iterator[Any]:
    """The rubrics inside a rubric group that do the scoring, in order."""
    is_group = isinstance(rubric, vf.RubricGroup)
    if not is_group or _has_own_group_logic(rubric):
        yield rubric
    for member in rubric.rubrics if is_group else ():
        yield from leaves(member)


def needs_group(rubric: Any) -> bool:
    return _has_own_group_logic(rubric) or any(map(rubric._is_group_func, rubric.funcs))


def _has_own_group_logic(rubric: Any) -> bool:
    return type(rubric).score_group not in (vf.Rubric.score_group, vf.RubricGroup.score_group)


def make_strict(rubric: Any, key: int) -> None:
    """Have it raise where it would log and give 0, and reuse what was scored earlier."""
    one, many = rubric._call_individual_reward_func, rubric._call_group_reward_func

    async def score_one(func: Any, state: Any) -> Any:
        place = key, rubric.funcs.index(func) if func in rubric.funcs else None
        earlier = state.get(_EARLIER) or {}
        return earlier[place] if place in earlier else await _raising(one, func, state, float)

    async def score_many(func: Any, states: list[Any]) -> Any:
        return await _raising(many, func, states, list)

    rubric._call_individual_reward_func, rubric._call_group_reward_func = score_one, score_many
    rubric.envyard_key = key


async def _raising(call: Any, func: Any, subject: Any, convert: Callable[[Any], Any]) -> Any:
    errors: list[Exception] = []

    @wraps(func)
    async def watched(**arguments: Any) -> Any:
        try:
            value = func(**arguments)
            return convert(await value if inspect.isawaitable(value) else value)
        except Exception as error:
            errors.append(error)
            raise

    result = await call(watched, subject)
    if errors:
        raise errors[0]
    return result


async def score(rubric: Any, states: list[Any]) -> list[Score]:
    await rubric.score_group(states)
    return [Score(state["reward"], dict(state["metrics"] or {})) for state in states]


async def hold_for_group(rubric: Any, state: Any) -> Score:
    """Run the functions that come before the first group reward, and pack the state for the rest."""
    state[_EARLIER] = earlier = {}
    for leaf, place, func in _before_the_group(rubric):
        earlier[leaf.envyard_key, place] = await leaf._call_individual_reward_func(func, state)
    packed = {}
    for name, value in dict.items(state):
        if name != "client":
            with suppress(Exception):  # such as a lock or a socket
                packed[name] = pickle.dumps(value).decode("latin-1")
    return Score(0.0, state=packed)


def _before_the_group(rubric: Any) -> Iterator[tuple[Any, int, Any]]:
    for leaf in leaves(rubric):
        if _has_own_group_logic(leaf):
            return
        for place, func in enumerate(leaf.funcs):
            if leaf._is_group_func(func):
                return
            yield leaf, place, func


def unpack_state(held: Score) -> Any:
    """What `hold_for_group` packed, in another worker of the same run."""
    return vf.State({name: pickle.loads(text.encode("latin-1")) for name, text in (held.state or {}).items()})
