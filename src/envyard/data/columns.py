"""Which column holds the question, and which the answer."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from envyard.core.errors import UsageError

Record = tuple[str, Any, Any]
"""Where in its file a task is, its question and its answer."""

# The usual names, best first. Two of one rank in the same file are ambiguous.
_USUAL = {
    "question": ("question questions problem prompt", "query messages input instruction", "q"),
    "answer": (
        "answer answers",
        "final_answer correct_answer expected_answer reference_answer gold_answer ground_truth "
        "reward_model.ground_truth",
        "gold target expected reference expected_output",
        "solution output response label completion",
        "a",
    ),
}


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


@dataclass
class Columns:
    """The names that the user gave, if any. After `choose`, the names as the file spells them."""

    question: str | None
    answer: str | None

    def _candidates(self, role: str, names: list[str]) -> list[str]:
        given = getattr(self, role)
        if given in names:
            return [name for name in names if name == given]
        ranks = [[_fold(given)]] if given else [rank.split() for rank in _USUAL[role]]
        return next(filter(None, ([name for name in names if _fold(name) in rank] for rank in ranks)), [])

    def found_in(self, names: list[str]) -> int:
        """How many of the two are among these names."""
        return sum(bool(self._candidates(role, names)) for role in _USUAL)

    def choose(self, names: Iterable[str], where: str) -> tuple[str, str]:
        names = list(names)
        self.question, self.answer = (self._choose(role, names, where) for role in _USUAL)
        return self.question, self.answer

    def _choose(self, role: str, names: list[str], where: str) -> str:
        found = self._candidates(role, names)
        if len(found) == 1:
            return found[0]
        listed = ", ".join(name[:40] for name in (found or names)[:20] if name) or "nothing"
        if len(set(found)) == 1:
            raise UsageError(f'{where}: two columns are named "{found[0]}". Rename one.')
        missing = f'no "{getattr(self, role) or role}" column'
        problem = f"more than one column could be the {role}" if found else missing
        raise UsageError(
            f"""{where}: {problem} (found: {listed}). Name it with -a '{{"{role}_column": "..."}}'."""
        )


def dotted_names(record: dict[str, Any]) -> list[str]:
    """A record's keys, and `outer.inner` for those one level down."""
    inner = (f"{key}.{name}" for key, value in record.items() if isinstance(value, dict) for name in value)
    return [*record, *inner]


def lookup(record: dict[str, Any], name: str) -> Any:
    if name in record:
        return record[name]
    outer, _, inner = name.partition(".")
    if isinstance(record.get(outer), dict):
        return record[outer].get(inner)
    return next((value for key, value in record.items() if _fold(key) == _fold(name)), None)
