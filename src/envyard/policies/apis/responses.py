"""OpenAI's Responses. Each request carries the whole conversation, and the server is asked to store none."""

import os
from collections.abc import Container, Iterator, Mapping
from typing import Any

from envyard.core.policy import Request
from envyard.core.types import Constraints, Reply, Usage
from envyard.policies.apis import serving
from envyard.policies.apis.base import Api, Asked, Json, Reader, as_it_came, image_url, parts_of, usage_of
from envyard.policies.apis.quirks import Feature
from envyard.policies.apis.refusal import Refusal
from envyard.util.images import image_part
from envyard.util.messages import PROVIDER_ITEMS, Message, as_assistant, text_of
from envyard.util.plain import dumps

_FILE_FIELDS = ("filename", "file_data", "file_url", "file_id")


def write_request(request: Request, settings: Json, without: Container[Feature]) -> Json:
    body = {"store": False, **settings, "input": [item for m in request.messages for item in _items(m)]}
    if "max_tokens" in body:
        body["max_output_tokens"] = body.pop("max_tokens")
    if Feature.ENCRYPTED_REASONING not in without:
        body["include"] = list(dict.fromkeys([*body.get("include", ()), "reasoning.encrypted_content"]))
    if request.tools:  # left out, `strict` would be true, which makes every argument required
        usual = {"type": "function", "strict": False, "parameters": None}
        body["tools"] = [usual | tool.get("function", tool) for tool in request.tools]
    if choice := request.constraints.get("tool_choice"):
        body["tool_choice"] = (
            choice if isinstance(choice, str) else {"type": "function", **choice["function"]}
        )
    if form := request.constraints.get("response_format"):
        body["text"] = body.get("text", {}) | {
            "format": {"type": form["type"], **form.get("json_schema", {})}
        }
    return body


def _items(message: Message) -> list[Json]:
    if message["role"] == "tool":
        return [
            {"type": "function_call_output", "call_id": message["tool_call_id"], "output": _content(message)}
        ]
    if message["role"] != "assistant":
        return [{"role": message["role"], "content": _content(message)}]
    calls = [call_item(call["id"], **call["function"]) for call in message.get("tool_calls") or ()]
    spoken = [{"role": "assistant", "content": text_of(message)}] if text_of(message) or not calls else []
    return as_it_came(message, "responses", _said) or spoken + calls


def call_item(call_id: str, name: str, arguments: str | Json) -> Json:
    text = arguments if isinstance(arguments, str) else dumps(arguments).decode()
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": text}


def _content(message: Message) -> str | list[Json]:
    return (
        list(map(_part, parts_of(message))) if isinstance(message.get("content"), list) else text_of(message)
    )


def _part(part: Json) -> Json:
    if part["type"] == "image_url":
        image = image_url(part)
        return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}
    if part["type"] == "file":
        return {"type": "input_file", **part["file"]}
    return {"type": "input_text", "text": part["text"]} if part["type"] == "text" else part


def _said(items: list[Json]) -> Message:
    def texts(kind: str, field: str) -> list[str]:
        parts = (part for item in items if item["type"] == kind for part in item.get(field) or ())
        return [part.get("text") or part.get("refusal") or "" for part in parts]

    calls = [
        {"id": item["call_id"], "name": item["name"], "arguments": item["arguments"]}
        for item in items
        if item["type"] == "function_call"
    ]
    reasoning = "\n\n".join(texts("reasoning", "content") or texts("reasoning", "summary"))
    return {"content": "".join(texts("message", "content")), "reasoning": reasoning, "tool_calls": calls}


class ResponsesReader(Reader):
    """A stream's last event holds the whole response. Some servers leave out what they have sent before."""

    def __init__(self) -> None:
        super().__init__()
        self._items: list[Json] = []
        self._text: list[str] = []

    def _read_whole(self, body: Json) -> None:
        self._usage = body.get("usage") or {}
        if body.get("error"):
            raise Refusal(0, {"error": body["error"]})
        self._items = list(body["output"] or self._items)
        self.finish = (body.get("incomplete_details") or {}).get("reason") or body.get("status")

    def _read_event(self, event: Json) -> None:
        kind = event.get("type")
        self.progress += bool(event.get("delta"))
        if kind == "response.output_text.delta":
            self._text.append(event["delta"])
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
            self.progress += 1
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._read_whole({"output": [], "status": kind.removeprefix("response."), **event["response"]})
            self.is_over = True
        elif kind == "error":
            raise Refusal(0, event)

    def _message(self) -> Message:
        said = _said(self._items)
        said["content"] = said["content"] or "".join(self._text)
        is_plain = all(
            item["type"] in ("message", "function_call") and not item.get("phase") for item in self._items
        )
        if not is_plain and self._items[-1]["type"] != "reasoning":  # which is refused with nothing after it
            said[PROVIDER_ITEMS] = {"responses": list(map(_without_nulls, self._items))}
        return said

    def _count(self, used: Json) -> Usage:
        return usage_of(used, "input_tokens", "output_tokens")


def _without_nulls(item: Json) -> Json:
    """A reply has null for what is absent, and a request may not."""
    return {
        key: [_without_nulls(part) for part in value] if key == "content" else value
        for key, value in item.items()
        if value is not None
    }


# The gateway's end


def read_request(body: Json, items: Mapping[str, Json]) -> Asked:
    if body.get("conversation"):
        raise ValueError("there are no conversation objects here, so use input or previous_response_id")
    messages: list[Message] = []
    if body.get("instructions"):
        messages.append({"role": "system", "content": body["instructions"]})
    for item in _input(body):
        if item.get("type") == "item_reference" or item.keys() == {"id"}:
            if item["id"] not in items:
                raise ValueError(f"there is no earlier item {item['id']}")
            item = items[item["id"]]
        _add(item, messages)
    tools = {each.name: each.as_function() for each in serving.offered(_tools(body))}
    previous = body.get("previous_response_id")
    return Asked(messages, list(tools.values()), _constraints(body), serving.hosted(_tools(body)), previous)


def _input(body: Json) -> list[Json]:
    items = body["input"]
    return [{"role": "user", "content": items}] if isinstance(items, str) else list(items)


def _tools(body: Json) -> list[Json]:
    later = (item["tools"] for item in _input(body) if item.get("type") == "additional_tools")
    return [tool for tools in (body.get("tools") or (), *later) for tool in tools]


def _add(item: Json, messages: list[Message]) -> None:
    kind = item.get("type", "message")
    if kind in ("message", "agent_message"):
        messages.append({"role": item.get("role", "user"), "content": _read_content(item["content"])})
    elif kind in ("function_call", "custom_tool_call"):  # which belongs to the text before it
        said = messages.pop() if messages and messages[-1]["role"] == "assistant" else {}
        arguments = item["arguments"] if kind == "function_call" else {"input": item["input"]}
        name = serving.flat_name(item["name"], item.get("namespace"))
        calls = [*said.get("tool_calls", ()), {"id": item["call_id"], "name": name, "arguments": arguments}]
        messages.append(as_assistant(said | {"tool_calls": calls}))
    elif kind in ("function_call_output", "custom_tool_call_output"):
        messages.append(
            {"role": "tool", "tool_call_id": item["call_id"], "content": _read_content(item["output"])}
        )
    elif kind not in ("reasoning", "additional_tools"):
        raise ValueError(f"an item of the type {kind} cannot be passed on")


def _constraints(body: Json) -> Constraints:
    choice, form = body.get("tool_choice"), (body.get("text") or {}).get("format")
    if isinstance(choice, dict) and choice["type"] in ("function", "custom"):
        choice = serving.named(serving.flat_name(choice["name"], choice.get("namespace")))
    if form and form["type"] == "json_schema":
        form = {"type": "json_schema", "json_schema": {k: v for k, v in form.items() if k != "type"}}
    return serving.constraints_of(None, choice, form)


def _read_content(content: Any) -> str | list[Json]:
    return serving.content_of(list(map(_read_part, parts_of({"content": content}))))


def _read_part(part: Json) -> Json:
    if part["type"] == "input_image":
        return image_part(part["image_url"])
    if part["type"] == "input_file":
        return {"type": "file", "file": {name: part[name] for name in _FILE_FIELDS if part.get(name)}}
    if part["type"] == "encrypted_content":  # one agent's message to another, which no server has encrypted
        return {"type": "text", "text": part["encrypted_content"]}
    if "text" not in part:
        raise ValueError(f"a part of the type {part['type']} cannot be passed on")
    return {"type": "text", "text": part["text"]}


def _call(call: Json, tools: Mapping[str, serving.Offered]) -> Json:
    item = call_item(call["id"], **call["function"])
    if not (known := tools.get(item["name"])):
        return item
    item |= {"name": known.tool["name"]} | ({"namespace": known.namespace} if known.namespace else {})
    if known.is_custom:
        item |= {"type": "custom_tool_call", "input": serving.input_of(item.pop("arguments"))}
    return item


def write_reply(reply: Reply, request: Json) -> Json:
    name, text, usage = os.urandom(12).hex(), text_of(reply.message), reply.usage
    tools = {each.name: each for each in serving.offered(_tools(request))}
    items = [_call(call, tools) for call in reply.message.get("tool_calls") or ()]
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
        field = "input" if item["type"] == "custom_tool_call" else "arguments"
        empty = {**item, "content": []} if is_text else {**item, field: ""}
        yield "output_item.added", {"output_index": index, "item": empty}
        if is_text:
            part, where = item["content"][0], where | {"content_index": 0}
            yield "content_part.added", where | {"part": {**part, "text": ""}}
            yield "output_text.delta", where | {"delta": part["text"], "logprobs": []}
            yield "output_text.done", where | {"text": part["text"], "logprobs": []}
            yield "content_part.done", where | {"part": part}
        else:
            yield f"{item['type']}_{field}.delta", where | {"delta": item[field]}
            yield f"{item['type']}_{field}.done", where | {"name": item["name"], field: item[field]}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def failure(error: Json) -> Json:
    response = {"id": "resp_failed", "object": "response", "status": "failed", "error": error, "output": []}
    return {"type": "response.failed", "sequence_number": 0, "response": response, "error": error}


_LACKS = frozenset({Feature.SEED, Feature.PREFILL, Feature.STOP})
RESPONSES = Api(
    "responses", write_request, ResponsesReader, read_request, write_reply, events, failure, lacks=_LACKS
)
