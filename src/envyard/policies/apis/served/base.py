"""What the three have in common."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from envyard.core.types import Message, Reply, Tools
from envyard.policies.apis.base import Json


class Served(NamedTuple):
    """`write` takes the reply and its request. `events` cuts what it wrote into a stream.

    `previous` gives the id of any earlier reply that a request goes on from, without repeating its history.
    """

    read: Callable[[Json], tuple[list[Message], Tools]]
    write: Callable[[Reply, Json], Json]
    events: Callable[[Json], Iterator[Json]]
    previous: Callable[[Json], str | None] | None = None


def function(name: str, description: str | None, parameters: Json | None) -> Json:
    schema = parameters or {"type": "object", "properties": {}}
    return {
        "type": "function",
        "function": {"name": name, "description": description or "", "parameters": schema},
    }


def content_of(parts: list[Json]) -> str | list[Json]:
    """Parts in the chat shape, as one text if that is all that they are."""
    is_text = all(part["type"] == "text" for part in parts)
    return "\n".join(part["text"] for part in parts) if is_text else parts
