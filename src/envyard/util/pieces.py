"""Storing a list of messages as pieces of earlier lists, so that a record does not repeat itself.

`{"history": [start, stop]}` and `{"previous": [start, stop]}` are slices of the history and of the list
before. Any other piece is a message, whose text may go on from the first words of one in the list before:
`"after": [position, words]`.
"""

import re
from collections.abc import Sequence
from typing import Any

from envyard.util.messages import Message

Pieces = list[dict[str, Any]]

_WORTH_SHARING = 20  # words
_words = re.compile(r"(?<=\s)").split


def to_pieces(shown: list[Message], history: list[Message], previous: list[Message]) -> Pieces:
    pieces: Pieces = []
    at = 0
    while at < len(shown):
        runs = {"history": _longest_run(shown[at:], history), "previous": _longest_run(shown[at:], previous)}
        source, run = max(runs.items(), key=lambda each: len(each[1]))
        pieces.append({source: [run.start, run.stop]} if run else _shortened(shown[at], previous, at))
        at += len(run) or 1
    return pieces


def _longest_run(wanted: list[Message], source: list[Message]) -> range:
    """The longest stretch of `source` that `wanted` begins with; of several, the last."""
    best = range(0)
    for start in reversed(range(len(source))):
        if source[start] == wanted[0] and shared_length(source[start : start + len(best) + 1], wanted) > len(
            best
        ):
            best = range(start, start + shared_length(source[start:], wanted))
    return best


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of their common beginning."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def _shortened(message: Message, previous: list[Message], at: int) -> dict[str, Any]:
    text, before = message.get("content"), previous[at].get("content") if at < len(previous) else None
    if isinstance(text, str) and isinstance(before, str):
        words = _words(text)
        if (shared := shared_length(words, _words(before))) >= _WORTH_SHARING:
            return message | {"content": "".join(words[shared:]), "after": [at, shared]}
    return message


def from_pieces(pieces: Pieces, history: list[Message], previous: list[Message]) -> list[Message]:
    shown: list[Message] = []
    for piece in pieces:
        if "role" not in piece:
            [(source, (start, stop))] = piece.items()
            shown += (history if source == "history" else previous)[start:stop]
        elif "after" in piece:
            message = dict(piece)
            position, count = message.pop("after")
            shown.append(
                message
                | {"content": "".join(_words(previous[position]["content"])[:count]) + piece["content"]}
            )
        else:
            shown.append(piece)
    return shown


def without_shared_text(pieces: Pieces) -> Pieces:
    """Drop the text that pieces carry over, so that expanding them checks their references in linear time."""
    return [
        each | {"after": [each["after"][0], 0 * each["after"][1]], "content": each["content"][:0]}
        if "after" in each
        else each
        for each in pieces
    ]
