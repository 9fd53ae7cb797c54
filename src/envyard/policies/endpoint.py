"""Any OpenAI-compatible endpoint, with bounded retries."""

import asyncio
import errno
from random import Random
from time import monotonic
from typing import Any
from urllib.parse import urlsplit, urlunsplit

from msgspec.structs import replace

from envyard.core.errors import UsageError, require
from envyard.core.messages import count_turns
from envyard.core.plain import dumps
from envyard.core.system import allow_open_files
from envyard.core.text import log
from envyard.core.types import Reply
from envyard.policies.base import ContextOverflow, Policy, Request
from envyard.policies.completion import Completion
from envyard.policies.dialect import Dialect
from envyard.policies.faults import ContentFiltered, EndpointError, Kind, Refusal
from envyard.policies.limits import Throttle

aiohttp = require("aiohttp", "judge")

DEFAULT_TIMEOUT = 600.0
_FIRST_CONTACT = 10.0  # seconds to connect; and of silence, before asking if anything is there at all
_LONGEST_WAIT = 300.0  # a longer Retry-After is as good as a spent quota
_OUTAGE = (32, 120.0)  # requests given up in a row, and seconds without a reply, that stop a run


class EndpointPolicy(Policy):
    def __init__(
        self,
        model: str,
        base_url: str,
        key: str,
        key_var: str,
        sampling: dict[str, Any],
        retries: int,
        timeout: float | None,
    ) -> None:
        super().__init__()
        parts = urlsplit(base_url)
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        self._url = aiohttp.client.URL(urlunsplit(parts._replace(path=f"{path}/chat/completions")))
        self._models_url = urlunsplit(parts._replace(path=f"{path}/models"))
        self._where = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        self._headers = {"Content-Type": "application/json"}
        if key and not parts.username:
            self._headers["Authorization"] = f"Bearer {key}"
        self._proxy = _proxy_for(parts.scheme, parts.netloc.rpartition("@")[2])
        self._model, self._key, self._key_var = model, key, key_var
        self._sampling, self._retries, self._timeout = sampling, retries, timeout
        self._dialect = Dialect(model, sampling, self.say_once)
        files = allow_open_files(65_536)
        self._throttle = Throttle(most=max(1, files - min(files // 2, 1024)))  # the rest are the run's
        self._jitter = Random()
        self._session: Any = None
        self._probe: asyncio.Task[None] | None = None
        self._dead: str | None = None
        self._has_answered = False  # with anything at all
        self._has_replied = False
        self._given_up = 0
        self._outage_began = 0.0
        self._last_notice = 0.0
        self._unnoticed = 0

    async def close(self) -> None:
        session, self._session = self._session, None
        if self._probe:
            self._probe.cancel()
        if session:
            await session.close()

    async def act(self, request: Request) -> Reply:
        max_tokens, failures, shrinks = self._dialect.max_tokens, 0, 0
        while True:
            if self._throttle.is_full:
                most = self._throttle.most
                self.say_once(
                    f"Only {most} requests are sent at once, for lack of open files. Raise `ulimit -n`."
                )
            ticket = await self._throttle.acquire()
            body, version = self._dialect.body(request, max_tokens), self._dialect.version
            try:
                return await self._post(body, request)
            except (aiohttp.ClientError, OSError) as error:
                failures += 1
                wait = self._after_silence(error, failures)
            except Refusal as refusal:
                wait, kind = 0.0, refusal.kind
                if kind is Kind.LENGTH:
                    shrinks += 1
                    max_tokens = self._shrink(refusal, max_tokens if shrinks < 24 else None)
                elif kind is Kind.RATE_LIMIT:
                    failures += 1
                    self._throttle.slow_down(ticket)
                    wait = self._retry_in(refusal, failures, refusal.retry_after)
                elif version != self._dialect.version or self._dialect.learn(refusal, body):
                    pass
                elif kind is Kind.TRANSIENT:
                    failures += 1
                    wait = self._retry_in(refusal, failures, refusal.retry_after)
                else:
                    raise self._verdict(refusal) from None
            finally:
                self._throttle.release()
            await asyncio.sleep(wait)

    async def _post(self, body: dict[str, Any], request: Request) -> Reply:
        completion = Completion()
        session = self._session or self._connect()
        async with session.post(self._url, data=dumps(body), proxy=self._proxy) as response:
            self._has_answered = True
            if response.status != 200:
                raise Refusal(response.status, await response.read(), response.headers)
            while data := await response.content.readany():
                completion.feed(data)
        reply = completion.reply(count_turns(request.messages))
        self._has_replied, self._given_up = True, 0
        self._throttle.speed_up()
        self._dialect.reasoning_field = completion.reasoning_field or self._dialect.reasoning_field
        content = reply.message["content"]
        # vLLM and SGLang send only the continuation; llama.cpp sends the prefill too.
        if request.prefill and "continue_final_message" in body and not content.startswith(request.prefill):
            return replace(reply, message={**reply.message, "content": request.prefill + content})
        return reply

    def _connect(self) -> Any:
        silence = self._timeout or DEFAULT_TIMEOUT
        self._session = aiohttp.ClientSession(
            headers=self._headers,
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=self._timeout or _FIRST_CONTACT, sock_read=silence),
        )
        if self._timeout is None and not self._has_answered:
            self._probe = asyncio.create_task(self._check_pulse())
        return self._session

    async def _check_pulse(self) -> None:
        """A first reply may take minutes, but a live server lists its models at once."""
        await asyncio.sleep(_FIRST_CONTACT)
        if self._has_answered:
            return
        try:
            async with (
                asyncio.timeout(_FIRST_CONTACT),
                self._session.get(self._models_url, proxy=self._proxy),
            ):
                self._has_answered = True
        except (aiohttp.ClientError, OSError):
            if not self._has_answered:
                self._dead = f"nothing in {2 * _FIRST_CONTACT:g} s. If it is only slow, give --timeout"
                await self._session.close()  # which fails the requests that wait

    def _after_silence(self, error: Exception, failures: int) -> float:
        if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE) and failures > self._retries:
            raise UsageError("This process may open no more files. Raise `ulimit -n`, or lower -c.") from None
        timed_out = isinstance(error, TimeoutError)
        what = "no answer in time" if timed_out else self._safe(f"{type(error).__name__}: {error}")
        hopeless = timed_out or isinstance(error, aiohttp.ClientConnectorError)
        if self._dead or (not self._has_answered and failures > min(self._retries, 2 if hopeless else 4)):
            raise UsageError(
                f"The endpoint at {self._where} never answered ({self._dead or what}). "
                "Check the address, and that the server is up."
            ) from None
        return self._retry_in(what, failures, 0.0 if timed_out else None)

    def _retry_in(self, cause: Exception | str, failures: int, asked: float | None) -> float:
        """Seconds to wait before the next try. Raises if there is to be none."""
        what, now = self._safe(cause), monotonic()
        if asked and asked > _LONGEST_WAIT:
            raise UsageError(f"{self._where} asks for a wait of {asked:.0f} s ({what}).")
        if failures > self._retries:
            self._given_up += 1
            self._outage_began = now if self._given_up == 1 else self._outage_began
            if self._given_up >= _OUTAGE[0] and now - self._outage_began > _OUTAGE[1]:
                raise UsageError(f"{self._where} has failed {self._given_up} requests in a row ({what}).")
            tries = "1 try" if failures == 1 else f"{failures} tries"
            raise EndpointError(f"Gave up after {tries}: {what}") from None
        backoff = min(30.0, 0.5 * 2.0 ** min(failures - 1, 6)) * self._jitter.uniform(0.5, 1.0)
        wait = backoff if asked is None else asked + backoff / 4
        self._unnoticed += 1
        if now - self._last_notice > 1:
            others = f" ({self._unnoticed} retries since the last notice)" * (self._unnoticed > 1)
            log.warning("Retry %d of %d in %.1f s: %s%s", failures, self._retries, wait, what, others)
            self._last_notice, self._unnoticed = now, 0
        return wait

    def _shrink(self, refusal: Refusal, asked: int | None) -> int:
        room = refusal.tokens_that_fit(asked) if asked else None
        if room is None:
            kind = UsageError if refusal.blames_output_only() else ContextOverflow
            raise kind(self._safe(refusal)) from None
        if refusal.blames_output_only():
            self._dialect.max_tokens = room
        self.say_once(
            f"max_tokens={asked} is too large for the server; shrinking it to fit ({room}).", "shrink"
        )
        return room

    def _verdict(self, refusal: Refusal) -> Exception:
        """Whether a refusal that retrying cannot mend ends one rollout, or the run."""
        said, untried = self._safe(refusal), not self._has_replied
        match refusal.kind:
            case Kind.FILTER:
                return ContentFiltered(said)
            case Kind.QUOTA:
                return UsageError(f"The quota at {self._where} is spent ({said}).")
            case Kind.KEY if untried or refusal.status != 403:  # firewalls give 403 for what a request says
                problem = "refused the key in" if self._key else "wants a key. Put it in"
                return UsageError(f"{self._where} {problem} {self._key_var} ({said}).")
            case Kind.MODEL if untried or refusal.status == 404:
                return UsageError(f'{self._where} does not serve the model "{self._model}" ({said}).')
        if untried and refusal.status in (404, 405):
            return UsageError(
                f'{self._where} has no chat completions for "{self._model}" ({said}). '
                "Check the model's name, and the base URL, which usually ends in /v1."
            )
        if untried and any(name in refusal.text for name in self._sampling):
            return UsageError(f"{self._where} refused the sampling settings ({said}).")
        return EndpointError(said)

    def _safe(self, cause: object) -> str:
        text = str(cause).replace(str(self._url), self._where)
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


def _proxy_for(scheme: str, host: str) -> str | None:
    """Looked up once: aiohttp's own `trust_env` does it for each request, which doubles their cost."""
    from urllib.request import getproxies, proxy_bypass

    proxies = getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or proxy_bypass(host):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.startswith(("http://", "https://")):
        raise UsageError(
            f"Only HTTP proxies are supported, but the environment names a {proxy.split(':')[0]} one."
        )
    return proxy
