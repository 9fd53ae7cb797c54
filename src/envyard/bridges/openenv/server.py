"""`envyard serve`, from opening the module to the last session's end."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack, suppress

from aiohttp import web

from envyard.bridges.openenv.catalogue import Catalogue
from envyard.bridges.openenv.protocol import TOKEN_VAR
from envyard.bridges.openenv.routes import application, is_loopback
from envyard.bridges.openenv.sessions import Bounds, Sessions
from envyard.bridges.shared.resident import open_singly
from envyard.core.errors import UsageError
from envyard.core.system import allow_open_files
from envyard.core.text import log
from envyard.rollout.settings import EnvSpec

_SPARE_FILES = 512  # for the workers, and for connections that are being turned away


async def serve(spec: EnvSpec, host: str, port: int, bounds: Bounds) -> None:
    """Returns once SIGTERM has come and the sessions have drained."""
    token = os.environ.get(TOKEN_VAR, "").strip() or None
    if not token and not is_loopback(host):
        raise UsageError(
            f'Other machines could reach "{host}", so it needs a token. Set {TOKEN_VAR} to a long random '
            'text, and have clients send it as "Authorization: Bearer ...".'
        )
    if not allow_open_files(bounds.max_sessions + _SPARE_FILES):
        log.warning("This process may open too few files for --max-sessions. Raise `ulimit -n`.")
    async with AsyncExitStack() as stack:
        handle = await stack.enter_async_context(open_singly(spec, "eval"))
        catalogue = Catalogue(handle)
        sessions = Sessions(handle, catalogue, bounds)
        app = application(spec.env_id, handle.description, catalogue, sessions, token)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        stack.push_async_callback(sessions.drain, 0)
        try:
            await web.TCPSite(runner, host, port, backlog=4096).start()
        except (OSError, UnicodeError) as error:
            raise UsageError(
                f"Cannot listen on {host}:{port}: {error}. Try another --host or --port."
            ) from None
        told = asyncio.Event()
        with suppress(NotImplementedError):  # Windows
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told.set)
        address = f"[{host}]" if ":" in host else host
        log.info("Serving %s at http://%s:%d", spec.env_id, address, runner.addresses[0][1])
        while not told.is_set():
            await asyncio.sleep(0.1)
            sessions.watch()
        log.info("Draining %d sessions, for %g s at most.", len(sessions), bounds.drain_timeout)
        await sessions.drain(bounds.drain_timeout)
