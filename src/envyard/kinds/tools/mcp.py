"""An episode's session with an MCP server, through the official SDK."""

import asyncio
import os
import shutil
import sys
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

from envyard.kinds.tools.tool import MCP, Tool
from envyard.util.calling import T
from envyard.util.errors import OUT_OF_TIME, InfraError, UsageError, Wrecked, require
from envyard.util.images import as_parts, image_part
from envyard.util.messages import BadCall
from envyard.util.plain import dumps, loads

_FROM_THE_TOOL = (-32601, -32602, -32603)  # no such tool, bad arguments, or its exception
_MOST_PAGES = 1000


class Session:
    """An episode's connection to a server. It has its own task, which the SDK cancels if it breaks."""

    def __init__(self, server: MCP, state: dict[str, Any]) -> None:
        self._sdk = require("mcp", "mcp")
        if not hasattr(self._sdk, "Client"):
            raise UsageError("ey.MCP needs mcp 2.4 or later. Add envyard[mcp] to the module's dependencies.")
        self._server = server
        self._command = server._command_for(state)
        self._name = f"The MCP server {' '.join(self._command) or server._url}"

    async def open(self) -> list[Tool]:
        self._closing = asyncio.Event()
        connected: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._holder = asyncio.create_task(self._hold(connected))
        self._client = await self._answer(connected)
        listed, cursor, seen = dict[str, Any](), None, set[str | None]()
        while cursor not in seen and len(seen) < _MOST_PAGES:  # the last page's is None, as the first's was
            seen.add(cursor)
            page = await self._answer(self._client.list_tools(cursor=cursor))
            listed |= {tool.name: tool for tool in page.tools}
            cursor = page.next_cursor or None
        return [
            _ServersTool(
                {"name": name, "description": tool.description or "", "parameters": tool.input_schema},
                partial(self._call, name),
            )
            for name, tool in listed.items()
        ]

    async def _hold(self, connected: "asyncio.Future[Any]") -> None:
        server = self._server
        async with AsyncExitStack() as stack:
            if self._command:
                program, *arguments = self._command
                # A server that the module depends on is in its venv, which need not be on the PATH.
                program = shutil.which(program, path=os.path.dirname(sys.executable)) or program
                launch = self._sdk.StdioServerParameters(command=program, args=arguments, env=server._env)
                transport = self._sdk.stdio_client(launch, errlog=sys.__stderr__)
            else:
                http = require("mcp.client.streamable_http", "mcp")
                client = await stack.enter_async_context(http.create_mcp_http_client(server._headers))
                transport = http.streamable_http_client(server._url, http_client=client)
            connected.set_result(await stack.enter_async_context(self._sdk.Client(transport)))
            await self._closing.wait()

    async def _answer(self, asking: Awaitable[T], is_a_call: bool = False) -> T:
        """What keeps the answer from coming is an InfraError. But a call hangs as a function's does."""
        answer = asyncio.ensure_future(asking)
        try:
            await asyncio.wait([answer, self._holder], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                await self._holder
            return answer.result()
        except asyncio.CancelledError as cancelled:
            if (is_a_call or OUT_OF_TIME not in cancelled.args) and not self._holder.done():
                raise
            raise InfraError(f"{self._name} did not answer.") from None
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise InfraError(f"{self._name} failed: {str(error) or type(error).__name__}") from error
        finally:
            answer.cancel()

    async def _call(self, name: str, /, **arguments: Any) -> Any:
        try:
            result = await self._answer(self._client.call_tool(name, arguments), is_a_call=True)
        except InfraError as error:
            if getattr(error.__cause__, "code", None) not in _FROM_THE_TOOL:
                raise Wrecked(str(error)) if self._command else error from error.__cause__
            # A proxy's 500 has such a code too.
            await self._answer(self._client.list_tools(cache_mode="bypass"))
            raise BadCall(str(error.__cause__)) from None
        parts = [_as_part(each) for each in result.content]
        if result.structured_content is not None and not _is_told(result.structured_content, parts):
            parts.append(dumps(result.structured_content).decode())
        text = "\n".join(part for part in parts if isinstance(part, str))
        if result.is_error:
            raise BadCall(text)
        return as_parts(parts) or text

    async def close(self) -> None:
        self._closing.set()
        if not hasattr(self, "_client"):
            self._holder.cancel()
        await asyncio.gather(self._holder, return_exceptions=True)


class _ServersTool(Tool):
    _checks_arguments = False  # the server is the judge of its own

    def _read(self, given: dict[str, Any]) -> dict[str, Any]:
        return given


def _is_told(structured: Any, parts: list[Any]) -> bool:
    """Whether the texts say the same. Servers wrap a result that is no object in {"result": ...}."""
    values = list(parts)
    for at, part in enumerate(parts):
        with suppress(ValueError, TypeError):
            values[at] = loads(part)
    inner = (
        structured["result"] if isinstance(structured, dict) and [*structured] == ["result"] else structured
    )
    return bool(parts) and (structured in values or any(inner in (each, *each) for each in (values, parts)))


def _as_part(content: Any) -> str | dict[str, Any]:
    inner = getattr(content, "resource", content)
    if isinstance(text := getattr(inner, "text", None), str):
        return text
    kind, data = (
        getattr(inner, "mime_type", None) or "",
        getattr(inner, "data", None) or getattr(inner, "blob", None),
    )
    if data and kind.startswith("image/"):
        return image_part(f"data:{kind};base64,{data}")
    return f"[{kind or content.type}, which cannot be shown]" if data else f"[a link to {inner.uri}]"
