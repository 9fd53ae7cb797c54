"""Chat Completions."""

from collections.abc import Iterator

from envyard.core.messages import without_opaque
from envyard.core.types import Message, Reply, Tools
from envyard.policies.apis.base import Json
from envyard.policies.apis.served.base import Served


def read_request(body: Json) -> tuple[list[Message], Tools]:
    if (body.get("n") or 1) != 1:
        raise ValueError("n must be 1")
    return list(body["messages"]), list(body.get("tools") or ())


def write_reply(reply: Reply, request: Json | None = None) -> Json:
    usage, cut = reply.usage, reply.finish_reason == "length"
    reason = "length" if cut else "tool_calls" if reply.message.get("tool_calls") else "stop"
    return {
        "id": "envyard",
        "object": "chat.completion",
        "created": 0,
        "model": (request or {}).get("model", "envyard"),
        "choices": [{"index": 0, "message": without_opaque(reply.message), "finish_reason": reason}],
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


CHAT = Served(read_request, write_reply, events)
