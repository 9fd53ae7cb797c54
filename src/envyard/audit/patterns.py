"""From a reward's regular expression to the format of a reply that it would match."""

import re
import warnings
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from envyard.audit.formats import HOLE, WORKING

_ANY, _CAPTURED = "\1", "\2"  # stand for any text, and for any text that a group takes


def form_of_pattern(pattern: str) -> str | None:
    """Put the answer in the last group that takes free text. Gives None if the pattern marks nothing."""
    try:
        with warnings.catch_warnings(action="ignore"):
            text = _sample(_parser.parse(pattern))
    except (re.error, OverflowError, RecursionError):
        return None
    before, found, after = text.rpartition(_CAPTURED if _CAPTURED in text else _ANY)
    before, after = (each.replace(_CAPTURED, _ANY) for each in (before, after))
    form = re.sub(f"{_ANY}+", WORKING, before.strip(_ANY) + HOLE + after.strip(_ANY))
    return form if found and len(re.sub(rf"\s|{WORKING}", "", form)) > 2 and form.count(HOLE) == 1 else None


def _sample(nodes: Any) -> str:
    return "".join(_sample_of(str(kind), value) for kind, value in nodes)


def _sample_of(kind: str, value: Any) -> str:
    if kind == "LITERAL":
        return chr(value)
    if kind == "IN":
        first = _sample_of(str(value[0][0]), value[0][1])
        return _ANY if first.isalnum() or any(str(each) == "RANGE" for each, _ in value) else first
    if kind == "CATEGORY":
        return " " if str(value) == "CATEGORY_SPACE" else _ANY
    if kind == "BRANCH":
        return _sample(value[1][0])
    if kind == "SUBPATTERN":
        inner = _sample(value[-1])
        return _CAPTURED if value[0] and _ANY in inner and not re.search(r"\w{3}", inner) else inner
    if kind.endswith("REPEAT"):
        least, most, inner = value[0], value[1], _sample(value[2])
        return _ANY if _ANY in inner and most > 1 else inner * min(least, 20)
    if kind == "ASSERT":
        return _sample(value[1])
    return "" if kind in ("AT", "ASSERT_NOT", "GROUPREF") else _ANY
