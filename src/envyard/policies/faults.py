"""What an endpoint's refusal means, in the words that OpenAI, vLLM, SGLang and llama.cpp use."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any

from envyard.core.errors import InfraError, one_line
from envyard.core.plain import dumps, loads


class EndpointError(InfraError):
    """A request failed, and trying again did not or would not help."""


class ContentFiltered(InfraError):
    """The provider withheld the reply, so there is nothing of the model's to score."""


class Kind(Enum):
    TRANSIENT = auto()
    RATE_LIMIT = auto()
    KEY = auto()
    MODEL = auto()
    QUOTA = auto()
    FILTER = auto()
    LENGTH = auto()
    REQUEST = auto()


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


_QUOTA = _words(r"insufficient[_ ](quota|balance|credits)|credit balance|billing_hard_limit")
_FILTER = _words(r"content[_ ](filter|policy|management)|ResponsibleAI|invalid_prompt|flagged|moderation")
_KEY = _words(r"invalid[_ ]api[_ ]key|(incorrect|valid) api key|api key not valid")
_MODEL = _words(
    r"model_not_found|(unknown|invalid|no such) model|not a valid model|pinned to"
    r"|\bmodel\b.{0,120}(does not exist|not found)"
)
_OVERFLOW = _words(
    r"context[_ ](length|size|window)|maximum (model|allowed) length|max_model_len"
    r"|(prompt|input) is too long|tokens exceed the configured limit"
)
_OUTPUT_CAP = _words(r"(?:supports at most|max_model_len=(?:max_total_tokens=)?) ?(\d+)")
_OUTPUT_TOO_LARGE = _words(
    r"max_(completion_|new_)?tokens\W* (is too large|must be|cannot be greater)|max_tokens="
)
_WINDOW = _words(r"context length (?:is|of) (?:only )?(\d+)")
_PROMPT = _words(
    r"(at least )?(\d+) (?:in (?:the|your) (?:messages|prompt)|tokens from the input|input tokens)"
)
_FUNCTIONS = _words(r"(\d+) in the functions")
_SHARES_BLAME = _words(r"(?<!\d)[1-9]\d* (output tokens|(tokens )?(in|for) the completion)")


class Refusal(Exception):
    """An answer that is not a reply. Status 0 stands for a broken or empty one."""

    def __init__(self, status: int, body: Any, headers: Mapping[str, str] | None = None) -> None:
        if isinstance(body, bytes):
            text = body.decode(errors="replace")
            try:
                body = loads(text)
            except ValueError:
                body = text
        error = body.get("error", body) if isinstance(body, dict) else body
        fields = error if isinstance(error, dict) else {"message": error}
        said = fields.get("message") or fields.get("detail") or error
        if not status and str(fields.get("code")).isdigit():  # an error sent with 200, or inside a stream
            status = int(fields["code"])
        self.status = status
        self.retry_after = _retry_after(headers or {})
        # Gateways wrap the provider's words in their own, so search all of it.
        self.text = (error if isinstance(error, str) else dumps(error).decode())[:4000]
        super().__init__(f"HTTP {status}: " * bool(status) + one_line(said, 500))

    @property
    def kind(self) -> Kind:
        if self.status == 402 or _QUOTA.search(self.text):
            return Kind.QUOTA
        if self.status == 429:
            spent = "exceeded your current quota" in self.text and "retry" not in self.text.lower()
            return Kind.QUOTA if spent and self.retry_after is None else Kind.RATE_LIMIT
        if _OVERFLOW.search(self.text) or _OUTPUT_TOO_LARGE.search(self.text):
            return Kind.LENGTH
        if self.status < 500 and _FILTER.search(self.text):
            return Kind.FILTER
        if self.status in (0, 408, 409, 425) or self.status >= 500:
            return Kind.TRANSIENT
        if _MODEL.search(self.text):
            return Kind.MODEL
        return Kind.KEY if self.status in (401, 403, 407) or _KEY.search(self.text) else Kind.REQUEST

    def tokens_that_fit(self, asked: int) -> int | None:
        """A smaller `max_tokens` to try, or None if the prompt alone is too long."""
        window, prompt = _WINDOW.search(self.text), _PROMPT.search(self.text)
        if cap := _OUTPUT_CAP.search(self.text):
            room = int(cap[1]) if int(cap[1]) < asked else asked // 2
        elif window and prompt:
            room = int(window[1]) - int(prompt[2]) - sum(map(int, _FUNCTIONS.findall(self.text)))
            if prompt[1] or room >= asked:  # the server stopped counting, or wants a token to spare
                room = min(room, asked // 2) if prompt[1] else asked - 1
        elif _SHARES_BLAME.search(self.text) or _OUTPUT_TOO_LARGE.search(self.text):
            room = min(asked, int(window[1]) if window else asked) // 2
        else:
            return None
        return room if 0 < room < asked else None

    def blames_output_only(self) -> bool:
        return not _OVERFLOW.search(self.text)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError, TypeError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
