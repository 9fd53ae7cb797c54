"""The module behind `envyard eval http://host:port`."""

import os
from typing import Any

import msgspec

from envyard.bridges.openenv.client import Server
from envyard.bridges.openenv.foreign import Foreign
from envyard.bridges.openenv.protocol import FORMAT_VERSION, TOKEN_VAR, About
from envyard.bridges.openenv.served import Served
from envyard.core.environment import Environment
from envyard.core.errors import InfraError, UsageError


def load_environment(
    url: str,
    token_var: str | None = None,
    system_prompt: str | None = None,
    reset_args: dict[str, Any] | None = None,
    observation_key: str | None = None,
    reward: str = "sum",
    max_turns: int = 50,
) -> Environment:
    """An OpenEnv server. All but `url` and `token_var` are for one that is not `envyard serve`."""
    if token_var and not os.environ.get(token_var):
        raise UsageError(f"The variable {token_var}, named by token_var, is not set.")
    if reward not in ("sum", "last") or max_turns < 1 or not isinstance(reset_args, dict | None):
        raise UsageError('reward must be "sum" or "last", max_turns at least 1, and reset_args an object.')
    server = _server(url, token_var)
    try:
        about, schemas = server.ask("/envyard"), server.ask("/schema")
    except InfraError as error:
        raise UsageError(f"{error} Is the server running?") from None
    if isinstance(about, dict) and "format_version" in about:
        if about["format_version"] != FORMAT_VERSION:
            raise UsageError(f"{url} runs an envyard of another format. Use the same version at both ends.")
        if system_prompt or reset_args or observation_key or (reward, max_turns) != ("sum", 50):
            raise UsageError(f"{url} is `envyard serve`, so give the module's arguments to that command.")
        return Served(_server(url, token_var or TOKEN_VAR), msgspec.convert(about, About))
    if not (isinstance(schemas, dict) and isinstance(schemas.get("action"), dict)):
        raise UsageError(f"{url} is no OpenEnv server: it has no /schema. A model's endpoint goes after -b.")
    return Foreign(
        server,
        schemas["action"],
        system_prompt,
        reset_args or {},
        observation_key,
        reward == "last",
        max_turns,
    )


def _server(url: str, token_var: str | None) -> Server:
    token = os.environ.get(token_var or "", "").strip()
    return Server(url, token_var or "a variable, and name that as token_var", token)
