"""The loopback endpoint that v1 rollouts take for their model. The model's name says which episode asks."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from secrets import token_hex
from typing import Any

from aiohttp import web
from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.client import EvalClientConfig

from envyard.kinds.relay import Relay
from envyard.policies.apis.chat import write_reply


class LoopbackEndpoint:
    """Keeps the endpoint and the environment's own servers up while any episode is being played."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._relays: dict[str, Relay] = {}
        self._lock = asyncio.Lock()
        self._stack = AsyncExitStack()
        self._client: Any = None

    @asynccontextmanager
    async def context_for(self, relay: Relay) -> AsyncIterator[Any]:
        """Gives the `ModelContext` whose requests go to this episode."""
        name = token_hex(16)
        self._relays[name] = relay
        try:
            async with self._lock:
                self._client = self._client or await self._start()
            yield ModelContext(model=name, client=self._client)
        finally:
            del self._relays[name]
            async with self._lock:
                if not self._relays:
                    self._client = None
                    await self._stack.aclose()

    async def _start(self) -> Any:
        app = web.Application(client_max_size=2**30)
        app.router.add_post("/v1/chat/completions", self._answer)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        await self._stack.enter_async_context(self._env.serving())
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        return EvalClientConfig(base_url=url, api_key_var="ENVYARD_NO_KEY")

    async def _answer(self, request: web.Request) -> web.Response:
        body = await request.json()
        relay = self._relays.get(body.get("model"))
        reply = await relay.ask(body["messages"], body.get("tools")) if relay else None
        if reply is None:  # a harness takes this as the cue to stop, and the rollout is scored as it stands
            error = {
                "message": "The model's maximum context length is reached.",
                "code": "context_length_exceeded",
            }
            return web.json_response({"error": error}, status=400)
        completion = write_reply(reply)
        if not body.get("stream"):
            return web.json_response(completion)
        [choice] = completion["choices"]
        choice["delta"] = delta = dict(choice.pop("message"))
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
        chunk = json.dumps(completion | {"object": "chat.completion.chunk"})
        return web.Response(text=f"data: {chunk}\n\ndata: [DONE]\n\n", content_type="text/event-stream")
