"""Three environments on OpenEnv's own server, with its default of one session each. Prints the port."""

import socket
import sys

sys.modules["gradio"] = None  # optional, and slow to import

import uvicorn  # noqa: E402
from fastapi import FastAPI  # noqa: E402
from fastmcp import FastMCP  # noqa: E402
from openenv.core import env_server as oe  # noqa: E402


class Say(oe.Action):
    message: str


class Move(oe.Action):
    x: int
    y: int


class Seen(oe.Observation):
    text: str


class Echo(oe.Environment):
    state = oe.State()

    def reset(self, seed=None, episode_id=None):
        return Seen(text=f"Seed {seed}", metadata={"answer": "SECRET"})

    def step(self, action):
        if action.message == "raise":
            raise RuntimeError("It broke.")
        return Seen(text=action.message, reward=len(action.message), done=action.message == "bye")


class Walk(Echo):
    def step(self, action):
        return Seen(text="Arrived", reward=action.x * action.y, done=True)


class Adder(oe.MCPEnvironment):
    state = oe.State()

    def __init__(self):
        tools = FastMCP("adder")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Add two numbers."""
            return a + b

        super().__init__(tools)

    def reset(self, seed=None, episode_id=None):
        return oe.Observation()

    def _step_impl(self, action, timeout_s=None):
        raise NotImplementedError


app = FastAPI()
app.mount("/echo", oe.create_fastapi_app(Echo, Say, Seen))
app.mount("/walk", oe.create_fastapi_app(Walk, Move, Seen))
app.mount("/adder", oe.create_fastapi_app(Adder, oe.CallToolAction, oe.CallToolObservation))
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="error", ws_ping_interval=0.2, ws_ping_timeout=2)).run(
    [listener]
)
