"""A model at an endpoint of any of the three APIs."""

import asyncio
import re
from contextlib import suppress
from time import monotonic
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from envyard.core.policy import Request
from envyard.core.types import Reply, Usage
from envyard.policies.apis.anthropic import ANTHROPIC
from envyard.policies.apis.base import Json, Reader
from envyard.policies.apis.quirks import FOR_ONE_REQUEST, Feature, Kind
from envyard.policies.apis.refusal import ContentFiltered, Refusal
from envyard.policies.apis.table import APIS
from envyard.policies.base import TOKEN_LIMITS, ContextOverflow, ManagedPolicy, PromptCut
from envyard.policies.limits import Throttle
from envyard.policies.probes import Prefills, Truncation
from envyard.policies.retries import Retries
from envyard.policies.transport import BROKEN, Transport
from envyard.util.errors import UsageError
from envyard.util.messages import as_assistant, count_turns, last_reply, without_media
from envyard.util.system import allow_open_files

_MOST_SHRINKS = 24
_PROBE_TOKENS = 16  # the least that the Responses API takes
_PARTS = {"file": Feature.DOCUMENTS, "image_url": Feature.IMAGES}
_CALL_IN_TEXT = re.compile(
    r"<\W?tool_call\W?>|\[TOOL_CALLS]|<\|python_tag\|>|<function=|tool▁calls▁begin|to=functions\."
    r'|^\s*\{\s*"name"\s*:\s*"[\w.-]+"\s*,\s*"(arguments|parameters)"'
)


class _Attempt(Struct):
    """How one request is being sent. Its workarounds bind no other request, unless they are seen to work."""

    request: Request
    max_tokens: int | None
    without: frozenset[Feature]
    cap: int | None = None
    failures: int = 0
    shrinks: int = 0
    is_ollama: bool = False


class EndpointPolicy(ManagedPolicy):
    def __init__(
        self,
        model: str,
        base_url: str,
        api: str,
        key: str,
        key_var: str,
        sampling: dict[str, Any],
        retries: int,
        timeout: float | None,
    ) -> None:
        super().__init__()
        self._api, self._model, self._sampling = APIS[api], model, sampling
        self._key_problem = f"{'refused the key in' if key else 'wants a key. Put it in'} {key_var}"
        self._settings = {"model": model, "stream": True} | {
            k: v for k, v in sampling.items() if k not in TOKEN_LIMITS
        }
        self._max_tokens = next(filter(None, map(sampling.get, TOKEN_LIMITS)), self._api.max_tokens)
        self._without = frozenset({Feature.MAX_TOKENS} if "max_completion_tokens" in sampling else ())
        self._transport = Transport(base_url, self._api, key, timeout)
        self._retries = Retries(self._transport, retries)
        files = allow_open_files(65_536)
        self._throttle = Throttle(most=max(1, files - min(files // 2, 1024)))  # the rest are the run's
        self._prefills, self._truncation = Prefills(self._count), Truncation(self._count)
        self._binds_thinking = False

    async def close(self) -> None:
        await self._transport.close()

    async def act(self, request: Request) -> Reply:
        attempt = _Attempt(request, self._max_tokens, self._without)
        if self._binds_thinking and request.is_window:
            attempt.without |= {Feature.OLD_THINKING}
        reply = await self._persist(attempt)
        if await self._truncation.has_happened(request, reply, attempt.is_ollama):
            request.on_waste(reply.usage)
            raise PromptCut(
                f"{self._transport.where} dropped part of the prompt without saying so: it read only "
                f"{reply.usage.input_tokens:,} tokens. Give it a longer context; for Ollama, with "
                "OLLAMA_CONTEXT_LENGTH."
            )
        if not request.prefill or Feature.PREFILL in attempt.without | self._api.lacks:
            return reply
        sent = request.prefill.rstrip() if self._api is ANTHROPIC else request.prefill
        if continued := await self._prefills.continued(request, sent, reply):
            return continued
        request.on_waste(reply.usage)
        attempt.without |= {Feature.PREFILL}
        return await self._persist(attempt)

    async def _count(self, request: Request) -> int:
        """The tokens that the server reads of a request, or 0 if it does not say."""
        reader = self._api.reader()
        with suppress(*BROKEN, Refusal, ContentFiltered):
            attempt = _Attempt(request, _PROBE_TOKENS, self._without)
            await self._transport.post(self._body(attempt, attempt.without), reader)
            reader.reply(0)
        request.on_waste(used := reader.usage_so_far())
        return used.input_tokens

    async def _persist(self, attempt: _Attempt) -> Reply:
        """Send it until there is a reply, or no hope of one."""
        request, throttle, retries = attempt.request, self._throttle, self._retries
        while True:
            if throttle.is_full:
                self.say_once(
                    f"Only {throttle.most} requests go at once, for lack of open files. Raise `ulimit -n`."
                )
            ticket = await throttle.acquire()
            try:
                return await self._send(attempt)
            except BROKEN as error:
                attempt.failures += 1
                wait = retries.after_silence(error, attempt.failures)
            except Refusal as refusal:
                kind = refusal.kind([request.messages, request.tools])
                if kind is Kind.CUT_OFF:
                    return Reply(as_assistant(""), "length", Usage(0, attempt.max_tokens or 0))
                if kind is Kind.CROWDED:
                    throttle.slow_down(ticket)
                wait = self._after_refusal(refusal, kind, attempt)
            finally:
                throttle.release()
            await asyncio.sleep(wait)

    def _body(self, attempt: _Attempt, without: frozenset[Feature]) -> Json:
        settings = (
            self._settings | {"max_tokens": attempt.max_tokens} if attempt.max_tokens else self._settings
        )
        if Feature.STREAM in without:
            settings = {k: v for k, v in settings.items() if k != "stream_options"} | {"stream": False}
        request = attempt.request
        if (stop := request.constraints.get("stop")) and Feature.STOP not in without | self._api.lacks:
            own: Any = settings.get("stop") or []
            stops = dict.fromkeys([own, *stop] if isinstance(own, str) else [*own, *stop])
            settings = settings | {"stop": list(stops)}
        if request.constraints.get("optional_media"):
            refused = [kind for kind, feature in _PARTS.items() if feature in without]
            request = replace(request, messages=without_media(request.messages, refused))
        return self._api.write_request(request, settings, without)

    async def _send(self, attempt: _Attempt) -> Reply:
        request, reader, pending = attempt.request, self._api.reader(), self._retries.pending
        pending[id(attempt)] = monotonic()
        try:
            await self._transport.post(self._body(attempt, attempt.without), reader)
            reply = reader.reply(count_turns(request.messages))
        except BaseException:
            request.on_waste(reader.usage_so_far())
            raise
        finally:
            del pending[id(attempt)]
        self._retries.note_reply()
        self._throttle.speed_up()
        self._learn(attempt, reader)
        if (
            request.tools
            and "tool_calls" not in reply.message
            and _CALL_IN_TEXT.search(last_reply([reply.message]))
        ):
            self.say_once(
                "A reply has a tool call in its text, which the server did not read, so no tool was run. "
                "If that is so for every call, start the server with a parser: --enable-auto-tool-choice and "
                "--tool-call-parser for vLLM, --tool-call-parser for SGLang, --jinja for llama.cpp."
            )
        return reply

    def _learn(self, attempt: _Attempt, reader: Reader) -> None:
        """Keep, and tell of, what it took to get a reply."""
        for feature in attempt.without - self._without:
            self._without |= {feature} - FOR_ONE_REQUEST
            self._binds_thinking |= feature is Feature.OLD_THINKING
            self.say_once(feature.value)
        for feature in self._api.lacks:
            if _asks_for(attempt.request, feature):
                self.say_once(feature.value)
        if attempt.shrinks:
            asked, self._max_tokens = self._max_tokens, attempt.cap or self._max_tokens
            notice = (
                f"max_tokens={asked} is too large for the server; shrinking it to fit ({attempt.max_tokens})."
            )
            self.say_once(notice, "shrink")
        if reader.reasoning_field:
            self._settings["reasoning_field"] = reader.reasoning_field
        attempt.is_ollama = reader.is_ollama

    def _after_refusal(self, refusal: Refusal, kind: Kind, attempt: _Attempt) -> float:
        """Change the attempt as the refusal suggests, and say how long to wait. Raises if nothing helps."""
        said, asked = self._transport.without_secrets(refusal), attempt.max_tokens
        if kind in (Kind.TOO_LONG, Kind.OVER_CAP):
            attempt.max_tokens = (
                refusal.tokens_that_fit(asked) if asked and attempt.shrinks < _MOST_SHRINKS else None
            )
            if attempt.max_tokens is None:
                raise (ContextOverflow if kind is Kind.TOO_LONG else UsageError)(said) from None
            attempt.cap = attempt.max_tokens if attempt.max_tokens == refusal.cap() else attempt.cap
            attempt.shrinks += 1
            return 0.0
        for feature in refusal.features() if kind in (Kind.REQUEST, Kind.TRANSIENT) else ():
            if self._body(attempt, attempt.without | {feature}) != self._body(attempt, attempt.without):
                attempt.without |= {feature}
                return 0.0
        if kind not in (Kind.TRANSIENT, Kind.CROWDED):
            raise self._verdict(refusal, kind, attempt.request) from None
        attempt.failures += 1
        return self._retries.wait(said, attempt.failures, refusal.retry_after)

    def _verdict(self, refusal: Refusal, kind: Kind, request: Request) -> Exception:
        """Whether a refusal that retrying cannot fix ends one rollout, or the run."""
        where, said = self._transport.where, self._transport.without_secrets(refusal)
        untried, others = (
            not self._retries.has_replied,
            [name for name in APIS if APIS[name] is not self._api],
        )
        named = [name for name in others if refusal.says(f"v1/{APIS[name].path}", request.messages)]
        if untried and (named or (refusal.status in (404, 405) and kind is Kind.REQUEST)):
            flags = " or ".join(f"--api {name}" for name in named or others)
            return UsageError(
                f'{where} has no /{self._api.path} for "{self._model}" ({said}). If it speaks another API, '
                f"pass {flags}. Else check the model's name, and the base URL, which usually ends in /v1."
            )
        match kind:
            case Kind.FILTER:
                return ContentFiltered(said)
            case Kind.QUOTA:
                return UsageError(f"The quota at {where} is spent ({said}).")
            case Kind.SETUP:
                return UsageError(f"{where} is not set up for this run ({said}).")
            case Kind.KEY if untried or refusal.status != 403:  # firewalls give 403 for what a request says
                return UsageError(f"{where} {self._key_problem} ({said}).")
            case Kind.MODEL if untried or refusal.status == 404:
                return UsageError(f'{where} does not serve the model "{self._model}" ({said}).')
        if untried and any(
            refusal.says(rf"\b{re.escape(name)}\b", request.messages) for name in self._sampling
        ):
            return UsageError(f"{where} refused the sampling settings ({said}).")
        return self._retries.refused(said, request.messages)


def _asks_for(request: Request, feature: Feature) -> bool:
    if feature is Feature.SEED:
        return request.seed is not None
    return bool(request.prefill if feature is Feature.PREFILL else request.constraints.get("stop"))
