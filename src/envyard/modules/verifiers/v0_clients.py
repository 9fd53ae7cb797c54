"""The client through which a v0 rollout asks the episode for a reply."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

import verifiers as vf
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from openai.types.chat import ChatCompletion

from envyard.kinds.gateway import open_gateway
from envyard.kinds.relay import RelayEpisode
from envyard.policies.apis.chat import write_reply
from envyard.util.messages import Message


@asynccontextmanager
async def client_for(relay: RelayEpisode) -> AsyncIterator[Any]:
    """OpenAI's client on the gateway. From 0.1.11 Verifiers has clients of its own, which need no socket."""
    if hasattr(vf, "Client"):
        yield _direct_client()(relay)
        return
    with open_gateway(lambda model: relay) as (url, key):
        # Plain HTTP on loopback: loading certificates would cost more than the turn.
        async with DefaultAsyncHttpxClient(verify=False, trust_env=False) as http:
            yield AsyncOpenAI(base_url=url, api_key=key, http_client=http, timeout=None, max_retries=0)


@cache
def _direct_client() -> type:
    from verifiers.clients.openai_chat_completions_client import OpenAIChatCompletionsClient

    class DirectClient(OpenAIChatCompletionsClient):
        """Verifiers' own client, up to the point where it would send a request."""

        def __init__(self, relay: RelayEpisode) -> None:
            super().__init__(None)
            self._relay = relay

        async def get_native_response(
            self, prompt: list[Message], model: str, sampling_args: Any, tools: Any = None, **_: Any
        ) -> Any:
            reply = await self._relay.ask(prompt, tools)
            if reply is None:
                raise vf.OverlongPromptError
            return ChatCompletion.construct(**write_reply(reply))

        async def raise_from_native_response(self, response: Any) -> None:
            """An empty reply is scored like any other."""

        async def from_native_response(self, response: Any) -> Any:
            parsed = await super().from_native_response(response)
            if parsed.message.content is None and not parsed.message.tool_calls:
                parsed.message.content = ""
            return parsed

        async def close(self) -> None:
            pass

    return DirectClient
