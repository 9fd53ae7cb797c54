"""JSON and JSON Lines, whatever the file's name says."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from envyard.core.errors import UsageError
from envyard.data.columns import Columns, Record, dotted_names, lookup

MAX_DEPTH = 64

_SPACE = re.compile(r"\s*")


def json_records(path: Path, text: str, columns: Columns) -> Iterator[Record]:
    names: tuple[str, str] | None = None
    for where, record in _unwrapped(path, text, columns):
        if not isinstance(record, dict):
            raise UsageError(f"{where}: expected a JSON object with a question and an answer.")
        names = names or columns.choose(dotted_names(record), where)
        yield where, lookup(record, names[0]), lookup(record, names[1])


def _unwrapped(path: Path, text: str, columns: Columns) -> Iterator[tuple[str, Any]]:
    """The file's values; or, for an object around one list of them such as {"data": [...]}, that list's."""
    values = _Reader(path, text).values()
    for where, value in values:
        wraps = isinstance(value, dict) and columns.found_in(dotted_names(value)) < 2
        inside = value.values() if wraps else ()
        lists = [each for each in inside if isinstance(each, list) and each and isinstance(each[0], dict)]
        if len(lists) == 1 and columns.found_in(dotted_names(lists[0][0])) == 2:
            yield from ((f"{where}, item {number}", item) for number, item in enumerate(lists[0], 1))
        else:
            yield where, value
            yield from values


class _Reader:
    """Reads a value at a time, so as to know each one's line."""

    def __init__(self, path: Path, text: str) -> None:
        self._path, self._text = path, text
        self._at = self._counted = 0
        self._line = 1
        # Numbers stay as written: 1.50 is not 1.5 to a text match, and no integer is too long.
        self._decoder = json.JSONDecoder(
            parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=self._object
        )

    def values(self) -> Iterator[tuple[str, Any]]:
        while self._peek():
            if not self._skip("["):
                yield self._value()
                continue
            while not self._skip("]"):
                yield self._value()
                if not self._skip(",") and self._peek() != "]":
                    raise UsageError(f'{self._where()}: not valid JSON: expected "," or "]".')

    def _peek(self) -> str:
        self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
        return self._text[self._at : self._at + 1]

    def _skip(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _where(self) -> str:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return f"{self._path}, line {self._line}"

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        record = dict(pairs)
        if len(record) < len(pairs):
            seen: set[str] = set()
            for key, _ in pairs:
                if key in seen:
                    raise UsageError(f'{self._where()}: the key "{key:.40}" stands twice in one object.')
                seen.add(key)
        return record

    def _value(self) -> tuple[str, Any]:
        self._peek()
        where = self._where()
        too_deep = UsageError(f"{where}: the JSON is nested more than {MAX_DEPTH} levels deep.")
        try:
            value, self._at = self._decoder.raw_decode(self._text, self._at)
        except RecursionError:
            raise too_deep from None
        except json.JSONDecodeError as error:
            # An unfinished line is noticed only on the next, so name where the value began too.
            at = f"line {error.lineno}, " * (error.lineno != self._line) + f"column {error.colno}"
            raise UsageError(f"{where}: not valid JSON: {error.msg.removesuffix(' at')} at {at}.") from None
        level = [value]
        for _ in range(MAX_DEPTH):
            inner = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
            level = [item for items in inner for item in items if isinstance(item, dict | list)]
            if not level:
                return where, value
        raise too_deep
