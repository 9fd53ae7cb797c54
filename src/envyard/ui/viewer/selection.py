"""Which of a run's rollouts are listed, and in what order. The work is done in slices of time."""

import math
import operator
import re
from collections.abc import Callable
from time import monotonic

from envyard.core.messages import count_turns
from envyard.core.types import Rollout
from envyard.runs.reader import Entry, Reader
from envyard.ui.transcript import parts

ORDERS: dict[str, Callable[[Entry], tuple[float, ...]]] = {
    "task": lambda entry: (entry.example_id, entry.rollout_index),
    "lowest reward": lambda entry: (-math.inf if entry.reward is None else entry.reward,),
    "highest reward": lambda entry: (math.inf if entry.reward is None else -entry.reward,),
    "most tokens": lambda entry: (-entry.tokens,),
    "most turns": lambda entry: (-entry.turns,),
    "newest": lambda entry: (-entry.start,),
}
_SIGNS = {"<=": operator.le, ">=": operator.ge, "!=": operator.ne, "<": operator.lt, ">": operator.gt}
_SIGNS["="] = operator.eq
_FLAGS: dict[str, Callable[[Rollout], bool]] = {
    "is:error": lambda rollout: rollout.error is not None,
    "is:truncated": lambda rollout: rollout.is_truncated,
}
_TERM = re.compile(r'"([^"]*)"?|([\w/.-]+)(<=|>=|!=|<|>|=)(\S+)|(\S+)')


class Query:
    """Terms that must all hold: `reward<1`, `difficulty=3`, `is:error`, a word, or "a phrase"."""

    def __init__(self, text: str = "") -> None:
        terms = _TERM.findall(text)
        self._flags = [_FLAGS[word] for *_, word in terms if word in _FLAGS]
        self._tests = [(name, sign, value) for _, name, sign, value, _ in terms if name]
        self.words = [said for phrase, *_, word in terms if (said := phrase or word) and word not in _FLAGS]

    def __bool__(self) -> bool:
        return bool(self._flags or self._tests or self.words)

    def matches(self, rollout: Rollout) -> bool:
        flagged = all(flag(rollout) for flag in self._flags)
        if not (flagged and all(_holds(rollout, *test) for test in self._tests)):
            return False
        text = "\n".join(f"{p.label}\n{p.text}" for p in parts(rollout)).casefold() if self.words else ""
        return all(word.casefold() in text for word in self.words)


def _holds(rollout: Rollout, name: str, sign: str, wanted: str) -> bool:
    own = {"reward": rollout.reward, "task": rollout.example_id, "stop": rollout.stop_condition}
    own |= {"turns": count_turns(rollout.completion), "tokens": rollout.token_usage.output_tokens}
    for value in (own.get(name), rollout.metrics.get(name), rollout.tags.get(name)):
        if value is not None and _compares(value, sign, wanted):
            return True
    return False


def _compares(value: float | str, sign: str, wanted: str) -> bool:
    """As numbers if both are. Other texts are only equal or not."""
    try:
        return bool(_SIGNS[sign](float(value), float(wanted)))
    except ValueError:
        return sign in ("=", "!=") and isinstance(value, str) and _SIGNS[sign](value, wanted)


class Selection:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.order = "task"
        self.ask(Query())

    def ask(self, query: Query) -> None:
        self.query = query
        self.shown: list[Entry] = []
        self._entries, self._looked_at = self.reader.entries, 0

    def next_order(self) -> None:
        names = list(ORDERS)
        self.order = names[(names.index(self.order) + 1) % len(names)]
        self.shown = sorted(self.shown, key=ORDERS[self.order])

    @property
    def is_busy(self) -> bool:
        return not self.reader.at_end or self._looked_at < len(self._entries)

    def advance(self, seconds: float) -> bool:
        """Read and filter more of the run, for a slice of time. True if the list may have changed."""
        reader, deadline = self.reader, monotonic() + seconds
        for _ in reader.read(seconds / 2 if self.query else seconds):
            pass
        replaced = reader.entries is not self._entries
        if replaced:
            self.ask(self.query)
        before = self._looked_at
        found = [] if self.query else self._entries[before:]
        self._looked_at += len(found)
        while self._looked_at < len(self._entries) and monotonic() < deadline:
            entry = self._entries[self._looked_at]
            self._looked_at += 1
            if self.query.matches(reader.rollout(entry)):
                found.append(entry)
        if self._looked_at > before:
            self.shown = sorted(filter(reader.is_current, self.shown + found), key=ORDERS[self.order])
        return replaced or self._looked_at > before
