"""OpenAI's Responses."""

import os
from collections.abc import Iterator
from typing import Any

from envyard.core.messages import as_assistant, text_of
from envyard.core.types import Message, Reply, Tools
from envyard.policies.apis.base import Json, parts_of
from envyard.policies.apis.responses import call_item
from envyard.policies.apis.served.base import Served, content_of, function


def read_request(body: Json) -> tuple[list[Message], Tools]:
    if body.get("conversation"):
        raise ValueError("there are no conversation objects here, so use input or previous_response_id")
    messages: list[Message] = []
    if body.get("instructions"):
        messages.append({"role": "system", "content": body["instructions"]})
    items = body["input"]
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        kind = item.get("type", "message")
        if kind == "message":
            role = "system" if item["role"] == "developer" else item["role"]
            messages.append({"role": role, "content": _content(item["content"])})
        elif kind == "function_call":  # which belongs to the text before it
            said = messages.pop() if messages and messages[-1]["role"] == "assistant" else {}
            calls = [*said.get("tool_calls", ()), item | {"id": item["call_id"]}]
            messages.append(as_assistant(said | {"tool_calls": calls}))
        elif kind == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"])}
            )
        elif kind != "reasoning":
            raise ValueError(f"an item of the type {kind} cannot be passed on")
    tools = body.get("tools") or ()
    if hosted := [tool["type"] for tool in tools if tool["type"] != "function"]:
        raise ValueError(f"only functions can be offered as tools, and {hosted[0]} is none")
    return messages, [
        function(tool["name"], tool.get("description"), tool.get("parameters")) for tool in tools
    ]


def _content(content: Any) -> str | list[Json]:
    return content_of(list(map(_part, parts_of({"content": content}))))


def _part(part: Json) -> Json:
    if part["type"] == "input_image":
        return {"type": "image_url", "image_url": {"url": part["image_url"]}}
    return {"type": "text", "text": part["text"]}


def write_reply(reply: Reply, request: Json) -> Json:
    name, text, usage = os.urandom(12).hex(), text_of(reply.message), reply.usage
    items = [call_item(call["id"], **call["function"]) for call in reply.message.get("tool_calls") or ()]
    if text or not items:
        part: Json = {"type": "output_text", "text": text, "annotations": []}
        items.insert(0, {"type": "message", "role": "assistant", "content": [part]})
    is_cut = reply.finish_reason == "length"
    return {
        "id": f"resp_{name}",
        "object": "response",
        "created_at": 0,
        "model": request.get("model", "envyard"),
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": [
            item | {"id": f"item_{name}_{at}", "status": "completed"} for at, item in enumerate(items)
        ],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": request.get("tools") or [],
        "usage": {
            "input_tokens": usage.input_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.input_tokens + usage.output_tokens,
        },
    }


def events(response: Json) -> Iterator[Json]:
    for number, (kind, fields) in enumerate(_events(response)):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    yield "created", {"response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        where: Json = {"output_index": index, "item_id": item["id"]}
        is_text = item["type"] == "message"
        empty = {**item, "content": []} if is_text else {**item, "arguments": ""}
        yield "output_item.added", {"output_index": index, "item": empty}
        if is_text:
            part, where = item["content"][0], where | {"content_index": 0}
            yield "content_part.added", where | {"part": {**part, "text": ""}}
            yield "output_text.delta", where | {"delta": part["text"], "logprobs": []}
            yield "output_text.done", where | {"text": part["text"], "logprobs": []}
            yield "content_part.done", where | {"part": part}
        else:
            yield "function_call_arguments.delta", where | {"delta": item["arguments"]}
            yield (
                "function_call_arguments.done",
                where | {"name": item["name"], "arguments": item["arguments"]},
            )
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


RESPONSES = Served(read_request, write_reply, events, lambda body: body.get("previous_response_id"))
