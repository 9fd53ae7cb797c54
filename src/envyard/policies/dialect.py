"""The request that this particular server accepts, learned from what it refuses."""

import re
from collections.abc import Callable
from typing import Any

from envyard.core.messages import BadCall, read_arguments
from envyard.core.plain import dumps
from envyard.core.types import Message
from envyard.policies.base import Request
from envyard.policies.faults import Refusal

_ABOUT_PREFILL = re.compile(
    r"continue_final_message|add_generation_prompt|prefill|last message", re.IGNORECASE
)
_ABOUT_JSON = re.compile(r"arguments|json|expecting|unterminated|extra data|mapping", re.IGNORECASE)


class Dialect:
    def __init__(self, model: str, sampling: dict[str, Any], say: Callable[[str], None]) -> None:
        self._fixed = {"model": model, "stream": True, **sampling}
        if self._fixed["stream"]:
            self._fixed.setdefault("stream_options", {"include_usage": True})
        self.limit_field = "max_completion_tokens" if "max_completion_tokens" in sampling else "max_tokens"
        self.max_tokens: int | None = self._fixed.pop(self.limit_field, None)
        self.reasoning_field: str | None = None  # the one that the server itself has used
        self.prefills = True
        self.version = 0  # goes up with each thing learned
        self._takes_reasoning = True
        self._takes_bad_arguments = True
        self._say = say

    def body(self, request: Request, max_tokens: int | None) -> dict[str, Any]:
        body = {**self._fixed, "messages": self._messages(request.messages)}
        if max_tokens is not None:
            body[self.limit_field] = max_tokens
        if request.tools:
            body["tools"] = request.tools
        if request.seed is not None:
            body["seed"] = request.seed
        if request.prefill and self.prefills:
            body["messages"].append({"role": "assistant", "content": request.prefill})
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        return body

    def _messages(self, history: list[Message]) -> list[Message]:
        """Reasoning goes back only within a tool loop: that is, since the last message from the user."""
        messages, in_loop = [], self._takes_reasoning
        for message in reversed(history):
            in_loop = in_loop and message["role"] != "user"
            if "reasoning_content" in message:
                message = dict(message)
                reasoning = message.pop("reasoning_content")
                if in_loop:
                    message[self.reasoning_field or "reasoning_content"] = reasoning
            if not self._takes_bad_arguments and message.get("tool_calls"):
                message = {**message, "tool_calls": [_well_formed(call) for call in message["tool_calls"]]}
            messages.append(message)
        return messages[::-1]

    def learn(self, refusal: Refusal, body: dict[str, Any]) -> bool:
        """Change what is sent, if the refusal shows how. False if it does not."""
        text = refusal.text
        sent = body["messages"]
        calls = [call for message in sent for call in message.get("tool_calls") or ()]
        if _ABOUT_JSON.search(text) and any(_well_formed(call) is not call for call in calls):
            self._takes_bad_arguments = False
            self._say(
                "The server refuses malformed tool arguments in the history; they go back wrapped in JSON."
            )
        elif refusal.status not in (400, 422):
            return False
        elif "max_tokens" in body and re.search(r"max_completion_tokens|(?i:unsupported).*max_tokens", text):
            self.limit_field = "max_completion_tokens"
        elif "stream_options" in body and "stream_options" in text:
            del self._fixed["stream_options"]
        elif "continue_final_message" in body and _ABOUT_PREFILL.search(text):
            self.prefills = False
            self._say("The server cannot continue a started reply, so the model replies without the prefill.")
        elif body["stream"] and re.search(r"\bstream(ing)?\b", text, re.IGNORECASE):
            self._fixed["stream"] = False
            self._fixed.pop("stream_options", None)
            self._say("The server does not stream, so --timeout bounds whole replies.")
        elif "reasoning" in text and any("reasoning" in m or "reasoning_content" in m for m in sent):
            self._takes_reasoning = False
            self._say("The server refuses to be sent the model's reasoning; it is kept in the record only.")
        else:
            return False
        self.version += 1
        return True


def _well_formed(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    try:
        if function["arguments"].strip():
            read_arguments(function["arguments"])
            return call
    except BadCall:
        pass
    wrapped = {"malformed_arguments": function["arguments"]} if function["arguments"].strip() else {}
    return {**call, "function": {**function, "arguments": dumps(wrapped).decode()}}
