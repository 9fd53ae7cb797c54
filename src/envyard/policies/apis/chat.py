"""OpenAI's Chat Completions. Our messages are already in its shape."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

from envyard.core.policy import Request
from envyard.core.types import Reply, Usage
from envyard.policies.apis.base import Api, Asked, Json, Reader, parts_of, usage_of
from envyard.policies.apis.quirks import Feature
from envyard.policies.apis.refusal import BrokenReply, Refusal
from envyard.policies.apis.serving import Offered, constraints_of, hosted, input_of, named, offered
from envyard.util.messages import (
    OPAQUE,
    PROVIDER_ITEMS,
    BadCall,
    Message,
    as_assistant,
    read_arguments,
    text_of,
    without_opaque,
)
from envyard.util.plain import dumps, loads

_REASONING_FIELDS = ("reasoning_content", "reasoning")
_NOT_PLAIN = frozenset({"reasoning_content", "tool_calls", *OPAQUE})
_AS_THEY_ARE = ("tool_choice", "response_format")


def write_request(request: Request, settings: Json, without: Container[Feature]) -> Json:
    body = {**settings, "messages": _messages(request.messages, without)}
    field = body.pop("reasoning_field", None)
    for message in body["messages"] if field else ():
        if "reasoning_content" in message:
            message[field] = message.pop("reasoning_content")
    if Feature.MAX_TOKENS in without and "max_tokens" in body:
        body["max_completion_tokens"] = body.pop("max_tokens")
    if body["stream"] and Feature.STREAM_OPTIONS not in without:
        body.setdefault("stream_options", {"include_usage": True})
    if request.tools:
        body["tools"] = request.tools
    body |= {name: value for name, value in request.constraints.items() if name in _AS_THEY_ARE}
    if request.seed is not None and Feature.SEED not in without:
        body["seed"] = request.seed
    if request.prefill and Feature.PREFILL not in without:
        body["messages"].append({"role": "assistant", "content": request.prefill})
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return body


def _messages(history: list[Message], without: Container[Feature]) -> list[Message]:
    """Plain reasoning goes back only within a tool loop: that is, since the last message from the user."""
    if not [message for message in history if len(message) != 2 or "content" not in message]:
        return list(history)
    messages: list[Message] = []
    in_loop = True
    for message in reversed(history):
        in_loop = in_loop and message["role"] != "user"
        if not _NOT_PLAIN.isdisjoint(message):
            message = _assistant(message, in_loop, without)
        messages.append(message)
    messages.reverse()
    has_parts = any(m["role"] == "tool" and isinstance(m.get("content"), list) for m in messages)
    return _with_media_after_tools(messages) if has_parts else messages


def _assistant(message: Message, in_loop: bool, without: Container[Feature]) -> Message:
    if Feature.DROPPING_REASONING in without:
        message, in_loop = {"reasoning_content": "", **message}, True
    dropped = {PROVIDER_ITEMS} if in_loop else {PROVIDER_ITEMS, "reasoning_content"}
    if Feature.REASONING in without:
        dropped = {"reasoning_content", *OPAQUE}
    message = {key: value for key, value in message.items() if key not in dropped}
    if Feature.BAD_ARGUMENTS in without and message.get("tool_calls"):
        message["tool_calls"] = [_well_formed(call) for call in message["tool_calls"]]
    return message


def _well_formed(call: Json) -> Json:
    function = call["function"]
    try:
        arguments = function["arguments"] if read_arguments(function["arguments"]) else "{}"
    except BadCall:
        arguments = dumps({"malformed_arguments": function["arguments"]}).decode()
    return {**call, "function": {**function, "arguments": arguments}}


def _with_media_after_tools(history: list[Message]) -> list[Message]:
    """A tool's message takes only text here, so its media follow the turn's results, as the user's."""
    messages: list[Message] = []
    images: list[Json] = []
    for message, following in zip(history, [*history[1:], None], strict=True):
        if message["role"] == "tool" and (own := [p for p in parts_of(message) if p["type"] != "text"]):
            images += own
            message = {**message, "content": text_of(message) or "The image follows."}
        messages.append(message)
        if images and not (following and following["role"] == "tool"):
            messages.append({"role": "user", "content": images})
            images = []
    return messages


class ChatReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._has_message = False
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._opaque: Json = {}
        self._calls: list[Json] = []
        self._call_at: dict[Any, Json] = {}

    def _read_event(self, event: Json) -> None:
        if used := event.get("usage"):
            self._usage, self.is_ollama = used, event.get("system_fingerprint") == "fp_ollama"
        if not (choices := event.get("choices")):
            return
        choice = choices[0]
        if choice.get("error"):
            raise Refusal(0, choice)
        delta = choice.get("delta")
        if delta and type(text := delta.get("content")) is str and len(delta) == 1 + ("role" in delta):
            self._content.append(text)
            self.progress += bool(text)
        elif part := delta or choice.get("message"):
            self._add(part, whole=not delta)
        self.finish = choice.get("finish_reason") or self.finish
        self._has_message = self._has_message or "delta" in choice or choice.get("message") is not None

    def _read_whole(self, body: Json) -> None:
        self._read_event(body)

    def _add(self, part: Json, whole: bool) -> None:
        self._content.append(text := text_of(part) or part.get("refusal") or "")
        for field in _REASONING_FIELDS:
            if isinstance(thought := part.get(field), str) and thought:
                self.reasoning_field, text = field, thought
                self._reasoning.append(thought)
                break
        if details := part.get("reasoning_details"):
            _join_details(self._opaque.setdefault("reasoning_details", []), details, whole)
        if extra := part.get("extra_content"):
            self._opaque["extra_content"] = extra
        for piece in (pieces := part.get("tool_calls") or ()):
            self._add_to_call(piece, whole)
        self.progress += bool(text or details or pieces)

    def _add_to_call(self, piece: Json, whole: bool) -> None:
        function, call = piece.get("function") or {}, self._call_at.get(piece.get("index"))
        name, arguments = function.get("name") or "", function.get("arguments")
        arguments = arguments if isinstance(arguments, str | None) else dumps(arguments).decode()
        if call is None and not (name or piece.get("id")) and (last := self._call_at.get(None)):
            call = None if _is_whole(last["arguments"]) else last  # its rest, under another index
        if call is None or whole or (name and _begins_another(call, piece, name, arguments or "")):
            call = {"id": None, "name": "", "arguments": None}
            self._calls.append(call)
        self._call_at[piece.get("index")] = self._call_at[None] = call
        call["id"] = call["id"] or piece.get("id")
        if name != call["name"]:  # some servers repeat it in each piece
            call["name"] += name
        if arguments is not None:
            call["arguments"] = (call["arguments"] or "") + arguments
        if extra := piece.get("extra_content"):
            call["extra_content"] = extra

    def _message(self) -> Message:
        if not self._has_message:
            raise BrokenReply("the reply has no message")
        said = {"content": "".join(self._content), "reasoning": "".join(self._reasoning)}
        return {**said, "tool_calls": self._calls, **self._opaque}

    def _count(self, used: Json) -> Usage:
        return usage_of(used, "prompt_tokens", "completion_tokens")


def _begins_another(call: Json, piece: Json, name: str, arguments: str) -> bool:
    """Tell whether a streamed piece starts a new tool call. Neither indexes nor ids can be trusted."""
    has_new_id, has_new_name = piece.get("id") not in (None, "", call["id"]), call["name"] not in ("", name)
    if (has_new_name and (has_new_id or call["arguments"])) or (has_new_id and piece.get("index") is None):
        return True
    return (has_new_id or bool(arguments.strip())) and _is_whole(call["arguments"])


def _is_whole(arguments: str | None) -> bool:
    try:
        return (arguments or "").rstrip().endswith("}") and loads(arguments or "") is not None
    except ValueError:
        return False


def _join_details(details: list[Json], pieces: list[Json], whole: bool) -> None:
    """OpenRouter streams one detail's text in pieces, and wants it back whole, with its signature."""
    for piece in pieces:
        last = details[-1] if details and not whole else {}
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(piece.get("type", ""))
        if (
            field
            and all(last.get(key) == piece.get(key) for key in ("type", "index"))
            and not last.get("signature")
        ):
            text = (last.get(field) or "") + (piece.get(field) or "")
            last |= {key: value for key, value in piece.items() if value} | {field: text}
        else:
            details.append(dict(piece))


# The gateway's end


def read_request(body: Json, items: Mapping[str, Json]) -> Asked:
    if (body.get("n") or 1) != 1:
        raise ValueError("n must be 1")
    if body.get("functions"):
        raise ValueError("functions cannot be passed on, so send them as tools")
    given, choice = body.get("tools") or (), body.get("tool_choice")
    tools = [tool for tool in given if "function" in tool] + [each.as_function() for each in _custom(body)]
    if isinstance(choice, dict) and "custom" in choice:
        choice = named(choice["custom"]["name"])
    constraints = constraints_of(body.get("stop"), choice, body.get("response_format"))
    return Asked(list(map(_with_plain_calls, body["messages"])), tools, constraints, hosted(given))


def _custom(body: Json) -> Iterator[Offered]:
    return offered(
        tool | tool.get("custom", {}) for tool in body.get("tools") or () if "function" not in tool
    )


def _with_plain_calls(message: Message) -> Message:
    if not any("custom" in call for call in message.get("tool_calls") or ()):
        return message
    calls = [
        {"id": call["id"], "name": own["name"], "arguments": {"input": own["input"]}}
        if (own := call.get("custom"))
        else call
        for call in message["tool_calls"]
    ]
    return as_assistant(message | {"tool_calls": calls})


def _as_offered(message: Message, request: Json) -> Message:
    custom = {each.name for each in _custom(request)}
    calls = [
        {
            "id": call["id"],
            "type": "custom",
            "custom": {"name": own["name"], "input": input_of(own["arguments"])},
        }
        if (own := call["function"])["name"] in custom
        else call
        for call in message.get("tool_calls") or ()
    ]
    return message | {"tool_calls": calls} if calls else message


def write_reply(reply: Reply, request: Json | None = None) -> Json:
    message = _as_offered(without_opaque(reply.message), request or {})
    usage, cut = reply.usage, reply.finish_reason == "length"
    reason = "length" if cut else "tool_calls" if reply.message.get("tool_calls") else "stop"
    return {
        "id": "envyard",
        "object": "chat.completion",
        "created": 0,
        "model": (request or {}).get("model", "envyard"),
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
        },
    }


def events(completion: Json) -> Iterator[Json]:
    [choice] = completion["choices"]
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
    whole = {"index": 0, "delta": delta, "finish_reason": choice["finish_reason"]}
    yield completion | {"object": "chat.completion.chunk", "choices": [whole]}


CHAT = Api(
    "chat/completions", write_request, ChatReader, read_request, write_reply, events, lambda e: {"error": e}
)
