"""The same environment on OpenEnv's own server. Arguments: sync or async, turns, sessions."""

import socket
import sys
from typing import Any

import uvicorn

sys.modules["gradio"] = None  # type: ignore[assignment]  # optional, slow to import, and large

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app  # noqa: E402

style, turns, sessions = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


class Say(Action):  # type: ignore[misc]
    content: str


class Seen(Observation):  # type: ignore[misc]
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = []


class Echo(Environment):  # type: ignore[misc]
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, index: int = 0) -> Seen:
        self.left = turns
        return Seen(messages=[{"role": "user", "content": f"Task {index}"}])

    def step(self, action: Say) -> Seen:
        self.left -= 1
        if self.left:
            return Seen(messages=[{"role": "user", "content": action.content}], reward=0.0)
        return Seen(messages=[], reward=1.0, done=True)


class AsyncEcho(Echo):
    """Runs on the server's own loop, with no thread between: the fastest that OpenEnv can be."""

    async def reset_async(self, index: int = 0) -> Seen:
        return self.reset(index)

    async def step_async(self, action: Say) -> Seen:
        return self.step(action)


app = create_fastapi_app(AsyncEcho if style == "async" else Echo, Say, Seen, max_concurrent_envs=sessions)
listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
print(f"Serving at http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="error", loop="uvloop", backlog=4096)).run([listener])
