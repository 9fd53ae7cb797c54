"""An episode as one row of token ids that only grows, so that training sees just what sampling saw."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from envyard.core.errors import UsageError
from envyard.core.messages import count_turns
from envyard.core.types import Message, Reply, Tools, Usage
from envyard.policies.base import ContextOverflow, Policy, Request
from envyard.policies.chat_format import ChatFormat, read_reply

WINDOWED = (
    "The environment has a history window (history_window, or a Step with a context), so an episode is not "
    "one row of tokens that the model saw. To train on it, show the whole history."
)
_NEW_TOOLS = (
    "The environment changes its tools during an episode, so that is not one row of tokens that the model "
    "saw. To train on it, offer all the tools from the start."
)
_MARK = "envyard0reply0ends0here"


class Sampled(NamedTuple):
    """Without a `finish_reason`, it is worked out from the last id and the limit."""

    ids: list[int]
    logprobs: list[float]
    finish_reason: str | None = None


Generate = Callable[[list[int], int, int | None], Awaitable[Sampled]]  # of a prompt, a limit and a seed


class Codec:
    """Between one model's messages and its token ids. `end_ids` are any that end a turn besides the usual."""

    def __init__(
        self,
        tokenizer: Any,
        template_args: dict[str, Any] | None = None,
        end_ids: Collection[int] = (),
        stop: Sequence[str] = (),
        say: Callable[[str], None] = lambda text: None,
    ) -> None:
        self._tokenizer = tokenizer
        self._format = ChatFormat(tokenizer, template_args or {}, say)
        self._given_ends = {*end_ids, tokenizer.eos_token_id} - {None}
        self._stop = stop

    @cached_property
    def end_ids(self) -> set[int]:
        """Some templates close a turn with a special token that the tokenizer does not call its end."""
        closing = self._after({"role": "assistant"}, [{"role": "user", "content": "?"}], None)[:1]
        added = self._tokenizer.added_tokens_decoder
        return self._given_ends | {token for token in closing if token in added and added[token].special}

    def opening(self, request: Request) -> list[int]:
        return self._encode(self._format.render(request.messages, request.tools) + (request.prefill or ""))

    def between(self, said: Message, last_id: int, added: list[Message], request: Request) -> list[int]:
        """What closes the model's turn, unless it did so itself, and then the news and the next cue."""
        ids = self._after(said, added, request.tools, request.prefill or "")
        close = next((at for at, token in enumerate(ids) if token in self.end_ids), None)
        if close is not None and (close <= 1 or said.get("tool_calls")):
            return ids[close + (ids[close] == last_id) :]
        return ids

    def _after(
        self, said: Message, added: list[Message], tools: Tools | None, prefill: str = ""
    ) -> list[int]:
        # The real history is never rendered again, since a template may rewrite it. A stand-in is.
        stand_in: Message = {"role": "assistant", "content": _MARK}
        if calls := said.get("tool_calls"):
            arguments = f'{{"a": "{_MARK}"}}'  # for templates that drop the text beside a call
            stand_in["tool_calls"] = [
                {**call, "function": {**call["function"], "arguments": arguments}} for call in calls
            ]
        text = self._format.render([{"role": "user", "content": "?"}, stand_in, *added], tools)
        return self._encode(text.partition(_MARK)[2] + prefill)

    def reply(self, request: Request, prompt: list[int], sampled: Sampled, limit: int) -> Reply:
        ended = sampled.ids[-1] in self.end_ids
        # Special tokens stay, since some are tags such as <think>. Decoding after the prompt's last
        # tokens keeps a leading space, which some tokenizers drop at the start of a text.
        lead = prompt[-4:]
        whole = self._tokenizer.decode(lead + (sampled.ids[:-1] if ended else sampled.ids))
        text = whole[len(self._tokenizer.decode(lead)) :]
        for stop in self._stop:
            text, found, _ = text.partition(stop)
            ended = ended or bool(found)
        message = read_reply((request.prefill or "") + text, request.tools, count_turns(request.messages))
        cut = sampled.finish_reason == "length" if sampled.finish_reason else len(sampled.ids) >= limit
        reason = "length" if cut and not ended else "tool_calls" if "tool_calls" in message else "stop"
        return Reply(message, reason, Usage(len(prompt), len(sampled.ids)), sampled.ids, sampled.logprobs)

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False)
        return ids


class TokenRecorder(Policy):
    """Plays one episode. `mask` is 1 on the sampled ones of `completion_ids`, which alone have `logprobs`."""

    def __init__(self, codec: Codec, generate: Generate, max_tokens: int, max_length: int) -> None:
        super().__init__()
        self.prompt_ids: list[int] = []
        self.completion_ids: list[int] = []
        self.mask: list[int] = []
        self.logprobs: list[float] = []
        self._codec, self._generate = codec, generate
        self._max_tokens, self._max_length = max_tokens, max_length
        self._seen: list[Message] = []
        self._tools: Tools | None = None

    async def act(self, request: Request) -> Reply:
        if request.is_window:
            raise UsageError(WINDOWED)
        if self._seen and request.tools != self._tools:
            raise UsageError(_NEW_TOOLS)
        self._tools = request.tools
        shown: list[int] = []
        if self._seen:
            added = request.messages[len(self._seen) :]
            shown = self._codec.between(self._seen[-1], self.completion_ids[-1], added, request)
        else:
            self.prompt_ids = self._codec.opening(request)
        prompt = self.prompt_ids + self.completion_ids + shown
        limit = min(self._max_tokens, self._max_length - len(prompt))
        if limit < 1:
            raise ContextOverflow(
                f"The prompt has {len(prompt)} tokens, but the context holds {self._max_length}."
            )
        sampled = await self._generate(prompt, limit, request.seed)
        if not sampled.ids or len(sampled.logprobs) != len(sampled.ids):
            raise ValueError(
                f"The model gave {len(sampled.ids)} tokens and {len(sampled.logprobs)} log-probabilities."
            )
        self.completion_ids += shown + sampled.ids
        self.mask += [0] * len(shown) + [1] * len(sampled.ids)
        self.logprobs += [0.0] * len(shown) + sampled.logprobs
        reply = self._codec.reply(request, prompt, sampled, limit)
        self._seen = [*request.messages, reply.message]
        return reply


class StatelessPolicy(Policy):
    """Renders the whole history for each turn, as an endpoint does. Serves any number of episodes."""

    def __init__(self, codec: Codec, generate: Generate, max_tokens: int, max_length: int) -> None:
        super().__init__()
        self._new_tape = partial(TokenRecorder, codec, generate, max_tokens, max_length)

    async def act(self, request: Request) -> Reply:
        return await self._new_tape().act(replace(request, is_window=False))
