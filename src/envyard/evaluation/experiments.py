"""An experiment file: the settings of an evaluation, in which each list is one axis of a sweep."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from envyard.core.errors import UsageError
from envyard.modules.configs import beside, read_config
from envyard.modules.find import find
from envyard.modules.mixes import is_mix
from envyard.modules.signatures import arguments_of

_TABLES = ("env_args", "sampling_args")
_SEQUENCE = re.compile(r"(?i)\b(list|tuple|set|sequence|iterable|collection)(\[|$| )|^[\[(]")


class Point(NamedTuple):
    settings: dict[str, Any]
    varied: dict[str, Any]  # what sets it apart from the others


def read_experiment(path: str | os.PathLike[str], known: list[str], overrides: dict[str, Any]) -> list[Point]:
    """Every combination, with the last axis moving fastest. `known` are the keys that the file may have."""
    fields = read_config(path) | overrides
    for key in fields.keys() - known:
        hint = " A config for training goes to `envyard train`." * (key in ("steps", "group_size", "trl"))
        raise UsageError(f"{path}: {UsageError.unknown('key', key, known)}{hint}")
    if not isinstance(fields.get("env"), str):
        raise UsageError(f'{path} must name one environment, as in env = "wordle".')
    fields["env"] = beside(path, fields["env"])
    takes_lists = {"env_args": _list_arguments(fields["env"]), "sampling_args": {"stop", "stop_token_ids"}}
    axes = [list(_choices(key, value, takes_lists.get(key, set()))) for key, value in fields.items()]
    return [_joined(chosen) for chosen in product(*axes)]


def _joined(points: tuple[Point, ...]) -> Point:
    settings = {key: value for point in points for key, value in point.settings.items()}
    return Point(settings, {key: value for point in points for key, value in point.varied.items()})


def _choices(key: str, value: Any, takes_lists: set[str]) -> Iterator[Point]:
    if key in _TABLES and isinstance(value, dict):
        axes = [list(_values(name, each, name in takes_lists)) for name, each in value.items()]
        for table in map(_joined, product(*axes)):
            yield Point({key: table.settings}, table.varied)
    else:
        yield from _values(key, value, takes_list=False)


def _values(name: str, value: Any, takes_list: bool) -> Iterator[Point]:
    """For a setting that itself takes a list, only a list of lists is an axis."""
    is_axis = isinstance(value, list) and (not takes_list or (value and all(type(v) is list for v in value)))
    if is_axis and not value:
        raise UsageError(f"The list for {name} is empty, which leaves nothing to run.")
    for each in value if is_axis else [value]:
        yield Point({name: each}, {name: each} if is_axis and len(value) > 1 else {})


def _list_arguments(env: str) -> set[str]:
    with suppress(SyntaxError):  # which the run itself will report
        arguments = [] if is_mix(env) else arguments_of(find(env))
        return {name for name, *texts in arguments if any(map(_SEQUENCE.search, texts))}
    return set()
