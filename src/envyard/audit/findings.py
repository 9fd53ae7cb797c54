"""What a check reports."""

from typing import Literal

from msgspec import Struct

from envyard.core.types import Message, Task

Severity = Literal["error", "warning"]


class Finding(Struct, frozen=True):
    """`task` and `replies` are the proof, and `mend` says what to do. Only an error fails the check."""

    check: str
    severity: Severity
    detail: str
    mend: str
    task: Task | None = None
    replies: list[Message] = []
