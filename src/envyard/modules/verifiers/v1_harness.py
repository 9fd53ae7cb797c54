"""Verifiers' `null` harness, a chat loop with the task's tools, in this process and not in one a turn."""

import sys
from contextlib import AsyncExitStack
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import httpx
import verifiers.v1 as vf
from openai import AsyncOpenAI
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.null.harness import NullHarness
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import ProgramResult

from envyard.core.errors import InfraError

__all__ = ["ChatHarness"]

ID = "envyard_chat"
sys.modules[ID] = sys.modules[__name__]  # Verifiers imports a harness by its id


@cache
def _program() -> Any:
    program = sys.modules[f"{ID}_program"] = ModuleType(f"{ID}_program")
    exec(CHAT_PROGRAM_SOURCE, vars(program))
    return program


class ChatHarness(NullHarness):
    async def setup(self, runtime: vf.Runtime) -> None:
        pass

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> Any:
        program = _program()
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        if isinstance(prompt, str):
            messages.append({"role": "user", "content": prompt})
        else:
            messages += map(message_to_wire, prompt or ())
        flags = SimpleNamespace(
            api_key=secret, tool_interception_url=tool_interception_url, bash=False, edit=False, search=False
        )
        servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        async with AsyncExitStack() as stack:
            # Plain HTTP on loopback: loading certificates would cost more than the turn.
            http = httpx.AsyncClient(timeout=None, verify=False, trust_env=False)
            stack.push_async_callback(http.aclose)
            client = AsyncOpenAI(base_url=endpoint, api_key=secret, http_client=http, timeout=None)
            tools, dispatch, connections = await program.connect_mcp({"mcpServers": servers}, stack)
            chat = program.Compactor(client.with_options(max_retries=0), ctx.model, tools, False, None)
            try:
                await program.run_chat_loop(flags, chat, messages, dispatch, connections, http)
            except SystemExit as error:  # it was written as a program, and would stop our event loop
                raise InfraError("The harness lost its connection to Verifiers.") from error
        return ProgramResult(exit_code=0, stdout="", stderr="")
