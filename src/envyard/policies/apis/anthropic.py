"""Anthropic's Messages."""

import os
from collections.abc import Container, Iterator, Mapping
from itertools import takewhile
from typing import Any

from envyard.core.policy import Request
from envyard.core.types import Constraints, Reply, Usage
from envyard.policies.apis.base import (
    Api,
    Asked,
    Json,
    Reader,
    as_it_came,
    count,
    image_url,
    parts_of,
    reported_cost,
)
from envyard.policies.apis.quirks import Feature
from envyard.policies.apis.serving import HOSTED_TOOLS, constraints_of, content_of, function, named
from envyard.util.images import image_part
from envyard.util.messages import PROVIDER_ITEMS, Message, as_assistant, text_of, with_parsed_arguments
from envyard.util.plain import dumps

_DELTAS = {"text_delta": "text", "thinking_delta": "thinking", "signature_delta": "signature"}
_DELTAS["input_json_delta"] = "partial_json"
_THINKING = ("thinking", "redacted_thinking")

_BILLING = "x-anthropic-billing-header:"  # a block of Claude Code's that is for the server, not the model


def write_request(request: Request, settings: Json, without: Container[Feature]) -> Json:
    opening = list(takewhile(lambda message: message["role"] in ("system", "developer"), request.messages))
    opening = opening[: len(request.messages) - 1]  # there must be a message
    system = [block for message in opening for block in _blocks(message)]
    messages = _messages(request.messages[len(opening) :], Feature.OLD_THINKING not in without)
    body = {**settings, "messages": messages}
    if stop := body.pop("stop", None):
        body["stop_sequences"] = [
            *body.get("stop_sequences", ()),
            *([stop] if isinstance(stop, str) else stop),
        ]
    if choice := request.constraints.get("tool_choice"):
        body["tool_choice"] = _tool_choice(choice)
    if form := request.constraints.get("response_format", {}).get("json_schema"):
        schema = {"type": "json_schema", "schema": form.get("schema", {})}
        body["output_config"] = body.get("output_config", {}) | {"format": schema}
    if system:
        body["system"] = system
    if request.tools:
        body["tools"] = [_tool(tool.get("function", tool)) for tool in request.tools]
    if Feature.CACHING not in without:
        # Writing to the cache costs extra, so a lone question is not marked.
        _mark_for_caching(system)
        _mark_for_caching(messages[-1]["content"] if request.tools or len(messages) > 1 else [])
    if request.prefill and request.prefill.strip() and Feature.PREFILL not in without:
        messages.append({"role": "assistant", "content": request.prefill.rstrip()})  # a last space is refused
    return body


def _mark_for_caching(blocks: list[Json]) -> None:
    if blocks:
        blocks[-1] = blocks[-1] | {"cache_control": {"type": "ephemeral"}}


def _tool_choice(choice: str | Json) -> Json:
    if isinstance(choice, str):
        return {"type": "any" if choice == "required" else choice}
    return {"type": "tool", "name": choice["function"]["name"]}


def _tool(function: Json) -> Json:
    schema = function.get("parameters") or {"type": "object", "properties": {}}
    return {
        "name": function["name"],
        "description": function.get("description") or "",
        "input_schema": schema,
    }


def _messages(history: list[Message], with_thinking: bool) -> list[Json]:
    """The roles alternate, and nothing may be blank. A turn's tool results make one message of the user's."""
    messages: list[Json] = []
    for message in history:
        role = "assistant" if message["role"] == "assistant" else "user"
        if role == "assistant":
            blocks = as_it_came(message, "anthropic", message_of) or _blocks(message) + calls_of(message)
            blocks = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
            blocks = [block for block in blocks if with_thinking or block["type"] not in _THINKING]
            while blocks and blocks[-1]["type"] in _THINKING:  # as when it was cut off. That is refused.
                blocks.pop()
        elif message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"]}
            blocks = [result | {"content": _blocks(message) or ""}]
        else:
            blocks = _blocks(message) or [{"type": "text", "text": "(empty)"}]
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        elif blocks:
            messages.append({"role": role, "content": blocks})
    return messages


def _blocks(message: Message) -> list[Json]:
    parts = [part for part in parts_of(message) if part["type"] != "text" or part["text"].strip()]
    return list(map(_block, parts))


def _block(part: Json) -> Json:
    if part["type"] == "image_url":
        return {"type": "image", "source": _source(image_url(part)["url"])}
    if part["type"] == "file" and (url := part["file"].get("file_data") or part["file"].get("file_url")):
        return {"type": "document", "source": _source(url)}
    return part


def _source(url: str) -> Json:
    if not url.startswith("data:"):
        return {"type": "url", "url": url}
    head, _, data = url.removeprefix("data:").partition(",")
    return {"type": "base64", "media_type": head.partition(";")[0], "data": data}


def calls_of(message: Message) -> list[Json]:
    return [
        {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}
        for call in with_parsed_arguments(message).get("tool_calls") or ()
        for function in [call["function"]]
    ]


def message_of(blocks: list[Json]) -> Message:
    def of(kind: str) -> list[Json]:
        return [block for block in blocks if block["type"] == kind]

    calls = [
        {"id": b["id"], "function": {"name": b["name"], "arguments": b.get("partial_json") or b["input"]}}
        for b in of("tool_use")
    ]
    reasoning = "\n\n".join(block["thinking"] for block in of("thinking"))
    return {"content": "".join(b["text"] for b in of("text")), "reasoning": reasoning, "tool_calls": calls}


class AnthropicReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}

    def _read_whole(self, body: Json) -> None:
        self._blocks, self._usage = dict(enumerate(body["content"])), dict(body.get("usage") or {})
        self.finish = body.get("stop_reason")

    def _read_event(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "content_block_delta" and (field := _DELTAS.get(event["delta"]["type"])):
            self._pieces.setdefault((event["index"], field), []).append(event["delta"][field])
            self.progress += 1
        elif kind == "content_block_start":
            self._blocks[event["index"]] = event["content_block"]
        elif kind == "message_start":
            self._read_whole({"content": [], **event["message"], "stop_reason": None})
        elif kind == "message_delta":
            self._usage |= {name: n for name, n in (event.get("usage") or {}).items() if n is not None}
            self.finish = event["delta"].get("stop_reason") or self.finish
        self.is_over = kind == "message_stop"

    def _message(self) -> Message:
        for (index, field), pieces in self._pieces.items():
            self._blocks[index][field] = (self._blocks[index].get(field) or "") + "".join(pieces)
        said = message_of(blocks := list(self._blocks.values()))
        if any(block["type"] not in ("text", "tool_use") for block in blocks):
            calls = iter(calls_of(said))
            said[PROVIDER_ITEMS] = {
                "anthropic": [next(calls) if b["type"] == "tool_use" else b for b in blocks]
            }
        return said

    def _count(self, used: Json) -> Usage:
        cached, written = count(used, "cache_read_input_tokens"), count(used, "cache_creation_input_tokens")
        read = count(used, "input_tokens") + cached + written
        thinking = count(used.get("output_tokens_details"), "thinking_tokens")
        return Usage(read, count(used, "output_tokens"), cached, thinking, reported_cost(used), written)


# The gateway's end


def read_request(body: Json, items: Mapping[str, Json]) -> Asked:
    system = parts_of({"content": body.get("system")})
    system = [each for each in system if each["text"] and not _is_billing(each["text"])]
    messages = [{"role": "system", "content": _read_content(system)}] if system else []
    for message in body["messages"]:
        blocks = parts_of(message)
        if message["role"] == "assistant":
            messages.append(as_assistant(message_of(blocks)))
            continue
        for block in (each for each in blocks if each["type"] == "tool_result"):
            result = _read_content(block.get("content") or "")
            messages.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": result})
        if rest := [each for each in blocks if each["type"] != "tool_result"]:
            messages.append({"role": message["role"], "content": _read_content(rest)})
    tools, left_out = [], []
    for tool in body.get("tools") or ():
        if "input_schema" in tool:
            tools.append(function(tool["name"], tool.get("description"), tool["input_schema"]))
        elif tool["type"].startswith(HOSTED_TOOLS):
            left_out.append(tool.get("name", tool["type"]))
        else:
            raise ValueError(f"a tool of the type {tool['type']} cannot be passed on, as it has no schema")
    previous = (body.get("thread") or {}).get("previous_message_id")
    return Asked(messages, tools, _constraints(body), left_out, previous)


def _is_billing(text: str) -> bool:
    return text.startswith(_BILLING) and "\n" not in text.strip()


def _constraints(body: Json) -> Constraints:
    choice = body.get("tool_choice") or {"type": "auto"}
    chosen = named(choice["name"]) if choice["type"] == "tool" else choice["type"].replace("any", "required")
    if form := (body.get("output_config") or {}).get("format") or body.get("output_format"):
        form = {"type": form["type"], "json_schema": {"name": "reply", "schema": form["schema"]}}
    return constraints_of(body.get("stop_sequences"), chosen, form)


def _read_content(content: Any) -> str | list[Json]:
    return content_of([part for block in parts_of({"content": content}) for part in _read_block(block)])


def _read_block(block: Json) -> list[Json]:
    match block:
        case {"type": "text", "text": text} | {"type": "document", "source": {"type": "text", "data": text}}:
            return [{"type": "text", "text": text}]
        case {"type": "tool_reference", "tool_name": name}:
            return [{"type": "text", "text": f"The tool {name} is ready."}]
        case {"type": "document", "source": {"content": inner}} | {"type": "search_result", "content": inner}:
            return [part for each in parts_of({"content": inner}) for part in _read_block(each)]
        case {"type": "image", "source": source}:
            return [image_part(source.get("url") or _data_url(source))]
        case {"type": "document", "source": {"url": url}}:
            return [{"type": "file", "file": {"file_url": url}}]
        case {"type": "document", "source": source}:
            name = block.get("title") or "document.pdf"
            return [{"type": "file", "file": {"filename": name, "file_data": _data_url(source)}}]
    raise ValueError(f"a block of the type {block['type']} cannot be passed on")


def _data_url(source: Json) -> str:
    return f"data:{source['media_type']};base64,{source['data']}"


def write_reply(reply: Reply, request: Json) -> Json:
    text, calls = text_of(reply.message), calls_of(reply.message)
    reason = "max_tokens" if reply.finish_reason == "length" else "tool_use" if calls else "end_turn"
    return {
        "id": f"msg_{os.urandom(12).hex()}",
        "type": "message",
        "role": "assistant",
        "model": request.get("model", "envyard"),
        "content": ([{"type": "text", "text": text}] if text or not calls else []) + calls,
        "stop_reason": reason,
        "stop_sequence": None,
        "usage": {"input_tokens": reply.usage.input_tokens, "output_tokens": reply.usage.output_tokens},
    }


def events(message: Json) -> Iterator[Json]:
    yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None}}
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            empty, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            arguments = dumps(block["input"]).decode()
            empty, delta = block | {"input": {}}, {"type": "input_json_delta", "partial_json": arguments}
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}


def failure(error: Json) -> Json:
    return {"type": "error", "error": error}


def _headers(key: str) -> dict[str, str]:
    return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})


ANTHROPIC = Api(
    "messages",
    write_request,
    AnthropicReader,
    read_request,
    write_reply,
    events,
    failure,
    keep_alive=b'event: ping\ndata: {"type": "ping"}\n\n',
    headers=_headers,
    lacks=frozenset({Feature.SEED}),
    max_tokens=32_000,
    provider="ANTHROPIC",
    url="https://api.anthropic.com/v1",
)
