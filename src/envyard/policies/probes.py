"""Finding out what an endpoint does in silence, by having it count the tokens of other requests."""

import asyncio
import re
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from envyard.core.policy import Request
from envyard.core.types import Reply
from envyard.util.messages import Message, text_of
from envyard.util.plain import digest
from envyard.util.reasoning import without_reasoning

Count = Callable[[Request], Awaitable[int]]  # gives the tokens that the server reads of a request, or 0

_QUESTION, _WORD = {"role": "user", "content": "Name a colour."}, "The"
_A_NEW_TURN = 3  # tokens: the least that the word and a template's marks for another turn come to
_OPEN_TAG = re.compile(r"<(\w+)>(?!.*</\1>)", re.DOTALL)

_SHORT = 1000  # characters, which any context holds
_A_LONG_TOKEN = 8  # characters. English has about four in a token.
_PADDING = " ".join(map(str, range(12))) + "\n"
_ACQUITTALS = 3  # after which only a prompt longer than any that was read whole is suspected
_REMEMBERED = 4096  # replies


class Prefills:
    """Whether the endpoint has continued a prefill. Many ignore one, and write a whole reply."""

    def __init__(self, count: Count) -> None:
        self._count = count
        self._lock = asyncio.Lock()
        self._has_probed = False
        self._obeys: bool | None = None

    async def continued(self, request: Request, prefill: str, reply: Reply) -> Reply | None:
        """The reply with its prefill, or None if it does not go on from it."""
        said = reply.message["content"]
        if said.startswith(prefill):  # as llama.cpp sends it
            return reply
        async with self._lock:
            if not self._has_probed:
                self._obeys, self._has_probed = await self._probe(request, reply), True
        if self._obeys is False:
            return None
        if _opens_reasoning(prefill) and reply.message.get("reasoning_content"):  # the server has parsed it
            return reply
        if self._obeys is None and _starts_afresh(prefill, said, reply.finish_reason == "length"):
            return None
        return replace(reply, message=reply.message | {"content": prefill + said})

    async def _probe(self, request: Request, reply: Reply) -> bool | None:
        """Compare the tokens of a question: alone, with a word to continue, and with that word as a turn."""
        if not reply.usage.input_tokens:
            return None
        turn = [_QUESTION, {"role": "assistant", "content": _WORD}]
        alone, begun, closed = [
            await self._count(Request(messages, prefill=prefill, on_waste=request.on_waste))
            for messages, prefill in [([_QUESTION], None), ([_QUESTION], _WORD), (turn, None)]
        ]
        if alone and 0 < begun < closed:
            return True
        is_dropped = begun == alone != reply.usage.input_tokens
        return False if alone and (is_dropped or begun >= alone + _A_NEW_TURN) else None


def _opens_reasoning(prefill: str) -> bool:
    return not without_reasoning(f"{prefill}.").endswith(".")


def _starts_afresh(prefill: str, said: str, is_cut_off: bool) -> bool:
    """Whether the reply opens again what the prefill has opened, or never closes its reasoning."""
    if _opens_reasoning(prefill) and not is_cut_off and _opens_reasoning(prefill + said):
        return True
    if prefill.count("```") % 2:
        return said.count("```") % 2 == 0 and "```" in said and not is_cut_off
    if prefill.count("{") > prefill.count("}"):
        return said.count("{") == said.count("}") > 0 and not is_cut_off
    return any(f"<{tag}>" in said.partition(f"</{tag}>")[0] for tag in _OPEN_TAG.findall(prefill))


class Truncation:
    """Whether the endpoint has dropped part of a prompt, as Ollama does.

    Its count of tokens raises the suspicion. The proof is a second request with a longer first message: a
    server that reads it all counts more.
    """

    def __init__(self, count: Count) -> None:
        self._count = count
        self._sizes: dict[str, tuple[int, int]] = {}  # characters and tokens of a prompt, by its reply
        self._last_tokens, self._counts_vary = 0, False
        self._longest_whole = self._acquittals = 0

    async def has_happened(self, request: Request, reply: Reply, is_ollama: bool) -> bool:
        messages, tokens = request.messages, reply.usage.input_tokens
        self._counts_vary |= 0 < self._last_tokens != tokens
        self._last_tokens, size = tokens, sum(map(_length, messages))
        if not tokens or size < _SHORT:
            return False
        has_stalled = self._has_stalled(messages, reply.message, size, tokens)
        is_too_few = size > _A_LONG_TOKEN * tokens
        is_a_limit = tokens >= 128 and any(n.bit_count() == 1 for n in range(tokens, tokens + 3))
        if is_ollama or self._counts_vary:
            is_odd = has_stalled or is_too_few or is_a_limit
        else:  # the count may be made up
            is_odd = (is_a_limit and (has_stalled or size > 4 * tokens)) or (is_too_few and tokens >= 1024)
        is_doubted = is_odd and (is_ollama or self._acquittals < _ACQUITTALS)
        if not (is_doubted or (size > self._longest_whole and (is_odd or is_ollama))):
            return False
        if (again := await self._count(_lengthened(request))) == tokens:
            return True
        if again:
            self._longest_whole, self._acquittals = max(size, self._longest_whole), self._acquittals + 1
        return False

    def _has_stalled(self, messages: list[Message], reply: Message, size: int, tokens: int) -> bool:
        """Whether the count has grown far less than the conversation, since its last turn."""
        last = next((at for at in reversed(range(len(messages))) if messages[at]["role"] == "assistant"), 0)
        before = self._sizes.pop(digest(last, messages[last]), None) if last else None
        self._sizes[digest(len(messages), reply)] = size, tokens
        if len(self._sizes) > _REMEMBERED:
            del self._sizes[next(iter(self._sizes))]
        return before is not None and size - before[0] > _A_LONG_TOKEN * max(2, tokens - before[1])


def _length(message: Message) -> int:
    if not (calls := message.get("tool_calls")):
        return len(text if type(text := message.get("content")) is str else text_of(message))
    return len(text_of(message)) + sum(len(call["function"].get("arguments") or "") for call in calls)


def _lengthened(request: Request) -> Request:
    """Ollama keeps system messages, and drops the others from the oldest on."""
    messages = list(request.messages)
    at = next((at for at, each in enumerate(messages) if each["role"] not in ("system", "developer")), 0)
    content = messages[at].get("content") or ""
    longer = (
        _PADDING + content if isinstance(content, str) else [{"type": "text", "text": _PADDING}, *content]
    )
    messages[at] = messages[at] | {"content": longer}
    return replace(request, messages=messages)
