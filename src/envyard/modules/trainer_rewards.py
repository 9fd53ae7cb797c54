"""Calling a reward function the way that TRL or verl calls it."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from envyard.util.calling import maybe_await, needs_no_loop
from envyard.util.errors import UsageError

Row = Mapping[str, Any]
Result = dict[str, Any]  # a "score", which is None where the function does not apply, and any metrics

_OF_TRL = {"prompts", "completions", "completion_ids"}
_OF_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")


class Completion(NamedTuple):
    text: str
    tokens: int
    tool_calls: Sequence[Any] = ()


class _TokenIds:
    """Stands for a reply's token ids, of which only the number is known."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, at: object) -> int:
        raise UsageError("The reward reads the values of completion_ids, and only their number is known.")


class _TrainerState(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self and not name.startswith("_"):
            given = f"""-a '{{"trainer_state": {{"{name}": ...}}}}'"""
            raise UsageError(f"The reward reads trainer_state.{name}. Give it a value with {given}.")
        return self[name] if name in self else object.__getattribute__(self, name)


class RewardFunction:
    """One function, with the convention that its parameters show, or else that of its rows."""

    def __init__(self, name: str, function: Callable[..., Any], row: Row, extra: Row, state: Row) -> None:
        self.name, self._function, self._extra, self._state = name, function, extra, _TrainerState(state)
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self.parameters = names = [each.name for each in named]
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.is_verls = not _OF_TRL.intersection(names) and (
            "reward_model" in row or bool({"solution_str", "solution_strs"}.intersection(names))
        )
        self.takes_one = self.is_verls and "solution_strs" not in names
        if self.is_verls and "ground_truth" not in (row.get("reward_model") or {}):
            raise UsageError(f'{name}() is written for verl, but the rows lack "reward_model.ground_truth".')
        [offered] = self._arguments(row, [Completion("", 0)])
        for each in named:
            if each.default is each.empty and each.name not in offered:
                raise UsageError(
                    f'{name}() needs "{each.name}", which is no column of the rows ({", ".join(row)}) and '
                    "nothing that TRL or verl passes. TRL's functions take `completions`, and verl's take "
                    f"""`solution_str`. For a fixed value: -a '{{"kwargs": {{"{each.name}": ...}}}}'."""
                )

    @needs_no_loop
    async def __call__(self, row: Row, completions: Sequence[Completion]) -> list[Result]:
        calls = self._arguments(row, completions)
        returned = [await maybe_await(self._function(**arguments)) for arguments in calls]
        results = returned if self.takes_one else returned[0]
        is_a_list = hasattr(results, "__len__") and not isinstance(results, str | dict)
        if not is_a_list or len(results) != len(completions):
            raise TypeError(f"{self.name}() must return one reward for each completion: {results!r:.200}.")
        results = [each[0] if isinstance(each, tuple) else each for each in results]
        return [dict(each) if isinstance(each, dict) else {"score": each} for each in results]

    def _arguments(self, row: Row, completions: Sequence[Completion]) -> Iterator[dict[str, Any]]:
        """Make the keyword arguments of each call, from copies, since functions do change them."""
        for values in (self._as_verl if self.is_verls else self._as_trl)(deepcopy(row), completions):
            yield {k: v for k, v in values.items() if self._takes_all or k in self.parameters} | dict(
                self._extra
            )

    def _as_trl(self, row: Row, completions: Sequence[Completion]) -> list[dict[str, Any]]:
        values: dict[str, Any] = {name: [value] * len(completions) for name, value in row.items()}
        values.pop("completion", None)
        values["prompts"] = values.pop("prompt")
        values["completions"] = [
            each.text if isinstance(row["prompt"], str) else [_message(each)] for each in completions
        ]
        values["completion_ids"] = [_TokenIds(each.tokens) for each in completions]
        return [values | {"trainer_state": self._state, "log_extra": _ignore, "log_metric": _ignore}]

    def _as_verl(self, row: Row, completions: Sequence[Completion]) -> list[dict[str, Any]]:
        info: Row = (row.get("extra_info") or {}) | {"num_turns": None, "rollout_reward_scores": {}}
        truth, names = row["reward_model"]["ground_truth"], list(_OF_VERL)
        calls = [(row.get("data_source"), each.text, truth, dict(info)) for each in completions]
        if not self.takes_one:
            columns = zip(names, zip(*calls, strict=True), strict=True)
            return [{f"{name}s": list(values) for name, values in columns}]
        if "solution_str" not in self.parameters:  # verl's own scorers have other names for the reply
            names[1] = next((name for name in self.parameters[:2] if name not in _OF_VERL), names[1])
        return [dict(zip(names, call, strict=True)) for call in calls]


def _message(completion: Completion) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": completion.text}
    return message | {"tool_calls": list(completion.tool_calls)} if completion.tool_calls else message


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
