"""Messages between a keeper and its owner: plain data, with any open files."""

import marshal
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple


class Layer(NamedTuple):
    """A folder of the host's, shown at `point`. Changes to it stay in the workspace."""

    point: str
    source: str | None  # None for an empty one
    masked: list[str]  # what is left out, relative to `source`
    under: Sequence[str] = ()  # further folders of the host's, from the top, that `source` lies over


class Change(NamedTuple):
    """A path that differs from what it was at the mark. A deleted folder stands for all that it held."""

    path: str
    kind: str  # "file", "folder", "link", "other" (a socket or a pipe), or "deleted"
    existed: bool
    target: str = ""  # of a link, as it is written
    leads_to: str = ""  # and once every link on the way is followed


def send(sock: socket.socket, value: Any, fds: Sequence[int] = ()) -> None:
    data = marshal.dumps(value)
    socket.send_fds(sock, [len(data).to_bytes(8)], fds)
    sock.sendall(data)


def receive(sock: socket.socket) -> tuple[Any, list[int]]:
    head, fds, *_ = socket.recv_fds(sock, 8, 4)
    data, size = bytearray(), int.from_bytes(head)
    while len(data) < size and (part := sock.recv(min(size - len(data), 1 << 20))):
        data += part
    if not head or len(data) < size:
        raise EOFError
    return marshal.loads(data), fds
