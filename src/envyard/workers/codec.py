"""Plain data as the bytes that cross to a worker, and back."""

import marshal
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, cast

import msgspec

from envyard.core.context import Answer, Question
from envyard.core.types import Task
from envyard.util.plain import dumps, loads, plain


def pack(value: Any) -> bytes:
    # Unlike JSON and MessagePack, marshal carries every int, float and str as it is.
    return marshal.dumps(plain(value), 4)


def unpack(payload: bytes, kind: Any) -> Any:
    return msgspec.convert((marshal.loads(payload),), _box(kind)).value


async def ask_through(send: Callable[[bytes], Awaitable[bytes]], question: Question) -> Answer:
    return cast(Answer, unpack(await send(pack(question)), Answer))


def task_as_json(task: Task) -> Task | str:
    """Prepare a task for JSON. It becomes text if JSON would change it: integer keys, tuples, NaN."""
    return task if repr(msgspec.convert(loads(dumps(task)), Task)) == repr(task) else pack(task).hex()


def task_from_json(value: Any) -> Task:
    return (
        cast(Task, unpack(bytes.fromhex(value), Task))
        if isinstance(value, str)
        else msgspec.convert(value, Task)
    )


@cache
def _box(kind: Any) -> Any:
    """msgspec works out a type's plan anew for each conversion, unless it is a field of a struct."""
    return msgspec.defstruct("Box", [("value", kind)], array_like=True)
