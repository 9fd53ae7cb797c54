"""Putting a chat completion together, from a stream of events or from one JSON body."""

from typing import Any

from envyard.core.messages import as_assistant, text_of
from envyard.core.plain import loads
from envyard.core.types import Reply, Usage
from envyard.policies.faults import ContentFiltered, Refusal

_REASONING_FIELDS = ("reasoning_content", "reasoning")


class Completion:
    """Raises `Refusal` for an error in the body, and for a body that is broken or cut off."""

    def __init__(self) -> None:
        self.reasoning_field: str | None = None
        self._pending: list[bytes] = []  # bytes that do not yet make an event
        self._is_stream: bool | None = None
        self._ended = False
        self._has_choice = False
        self._finish_reason: str | None = None
        self._usage: dict[str, Any] = {}
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[dict[str, Any]] = []
        self._call_at: dict[Any, dict[str, Any]] = {}

    def feed(self, data: bytes) -> None:
        if self._is_stream is None and data.strip():  # servers mislabel both kinds, so look
            self._is_stream = not data.lstrip().startswith((b"{", b"[", b"<"))
        self._pending.append(data)
        if self._is_stream and b"\n" in data:
            *lines, rest = b"".join(self._pending).split(b"\n")
            self._pending = [rest]
            for line in lines:
                if line.startswith((b"data:", b"error:")):
                    field, _, event = line.partition(b":")
                    if field == b"error":
                        raise Refusal(0, event)
                    if event.strip() == b"[DONE]":
                        self._ended = True
                    elif event.strip():
                        self._read(event)

    def reply(self, turn: int) -> Reply:
        if self._is_stream:
            self.feed(b"\n")
        else:
            self._read(b"".join(self._pending))
        if not self._has_choice:
            raise Refusal(0, "the reply has no choices")
        if self._is_stream and not (self._ended or self._finish_reason):
            raise Refusal(0, "the stream was cut off")
        if self._finish_reason == "content_filter":
            raise ContentFiltered("The provider's content filter withheld the reply.")
        if self._finish_reason in ("error", "abort"):
            raise Refusal(0, f'the server ended the reply with "{self._finish_reason}"')
        said = {
            "content": "".join(self._content),
            "reasoning": "".join(self._reasoning),
            "tool_calls": self._calls,
        }
        used = self._usage
        usage = Usage(int(used.get("prompt_tokens") or 0), int(used.get("completion_tokens") or 0))
        return Reply(as_assistant(said, turn), str(self._finish_reason or "stop"), usage)

    def _read(self, data: bytes) -> None:
        try:
            event = loads(data)
            if event.get("error") or event.get("object") == "error":
                raise Refusal(0, event)
            self._usage = dict(event.get("usage") or self._usage)
            for choice in (event.get("choices") or ())[:1]:
                self._finish_reason = choice.get("finish_reason") or self._finish_reason
                part = choice.get("delta") or choice.get("message")
                is_withheld = choice.get("finish_reason") == "content_filter"
                self._has_choice |= part is not None or "delta" in choice or is_withheld
                if part:
                    self._add(part, whole=not choice.get("delta"))
        except (ValueError, AttributeError, TypeError, KeyError):
            raise Refusal(0, f"the reply is cut off or is no chat completion: {data[:120]!r}") from None

    def _add(self, part: dict[str, Any], whole: bool) -> None:
        self._content.append(text_of(part) or part.get("refusal") or "")
        for field in _REASONING_FIELDS:
            if isinstance(thought := part.get(field), str) and thought:
                self.reasoning_field = field
                self._reasoning.append(thought)
                break
        for piece in part.get("tool_calls") or ():
            call = None if whole else self._call_at.get(piece.get("index"))
            if call is None or (piece.get("id") and call["id"] not in (None, piece["id"])):
                call = self._call_at[piece.get("index")] = {"id": None, "name": "", "arguments": ""}
                self._calls.append(call)
            function = piece.get("function") or {}
            call["id"] = piece.get("id") or call["id"]
            if (name := function.get("name") or "") != call["name"]:  # some servers repeat it in each piece
                call["name"] += name
            arguments = function.get("arguments")
            if arguments is not None:
                call["arguments"] = call["arguments"] + arguments if isinstance(arguments, str) else arguments
