"""Anthropic's Messages."""

import os
from collections.abc import Iterator
from typing import Any

from envyard.core.messages import as_assistant, text_of
from envyard.core.plain import dumps
from envyard.core.types import Message, Reply, Tools
from envyard.policies.apis.anthropic import calls_of, message_of
from envyard.policies.apis.base import Json, parts_of
from envyard.policies.apis.served.base import Served, content_of, function


def read_request(body: Json) -> tuple[list[Message], Tools]:
    messages = [{"role": "system", "content": _content(body["system"])}] if body.get("system") else []
    for message in body["messages"]:
        blocks = parts_of(message)
        if message["role"] == "assistant":
            messages.append(as_assistant(message_of(blocks)))
            continue
        for block in (each for each in blocks if each["type"] == "tool_result"):
            result = _content(block.get("content") or "")
            messages.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": result})
        if rest := [each for each in blocks if each["type"] != "tool_result"]:
            messages.append({"role": message["role"], "content": _content(rest)})
    tools = body.get("tools") or ()
    if hosted := [tool["name"] for tool in tools if "input_schema" not in tool]:
        raise ValueError(f"only tools with an input_schema can be offered, and {hosted[0]} has none")
    return messages, [function(tool["name"], tool.get("description"), tool["input_schema"]) for tool in tools]


def _content(content: Any) -> str | list[Json]:
    return content_of(list(map(_part, parts_of({"content": content}))))


def _part(block: Json) -> Json:
    if block["type"] == "text":
        return {"type": "text", "text": block["text"]}
    if block["type"] != "image":
        raise ValueError(f"a block of the type {block['type']} cannot be passed on")
    source = block["source"]
    url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
    return {"type": "image_url", "image_url": {"url": url}}


def write_reply(reply: Reply, request: Json) -> Json:
    text, calls = text_of(reply.message), calls_of(reply.message)
    reason = "max_tokens" if reply.finish_reason == "length" else "tool_use" if calls else "end_turn"
    return {
        "id": f"msg_{os.urandom(12).hex()}",
        "type": "message",
        "role": "assistant",
        "model": request.get("model", "envyard"),
        "content": [{"type": "text", "text": text}] * bool(text or not calls) + calls,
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


def previous(body: Json) -> str | None:
    return (body.get("thread") or {}).get("previous_message_id")


ANTHROPIC = Served(read_request, write_reply, events, previous)
