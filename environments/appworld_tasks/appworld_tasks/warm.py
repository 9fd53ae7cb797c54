"""The process that imports the engine once, and then sets it up or forks worlds."""

import gc
import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import envyard as ey
from appworld_tasks import install, roots


def main() -> None:
    parent = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.dont_write_bytecode = False  # or each shell would compile its libraries anew
    job, arguments = sys.argv[1], json.loads(sys.argv[2])
    root, fault = Path(arguments["root"]), None
    try:
        install.unpack_apps()
        if arguments["demo"]:
            install.ensure_demo(root)
        elif job == "set_up":
            install.ensure_data(root, arguments["bundle"])
        if job == "serve":
            play = _warm_up(root)
    except Exception as error:
        if not isinstance(error, ey.UsageError | OSError):
            traceback.print_exc()
        fault = str(error) if isinstance(error, ey.UsageError) else f"AppWorld failed to load: {error!r}."
    with suppress(OSError):
        parent.sendall(json.dumps(fault).encode() + b"\n")
        if job == "serve" and not fault:
            _fork_on_request(parent, play)
    sys.stdout.flush()
    os._exit(0)


def _warm_up(root: Path) -> Callable[[socket.socket], None]:
    # The root is fixed here, and is named by a relative path, which cannot have "memory" in it.
    os.chdir(root)
    os.environ["APPWORLD_ROOT"] = "."
    from appworld_tasks import engine

    engine.warm_up(next(iter(roots.read_splits(root).values()))[0])
    sys.dont_write_bytecode = True  # graders are imported from the root
    gc.freeze()  # so that collecting does not copy the pages that worlds share
    return engine.serve


def _fork_on_request(parent: socket.socket, play: Callable[[socket.socket], None]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # worlds need no reaping
    while descriptors := socket.recv_fds(parent, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as episode, suppress(OSError):
            if os.fork():
                continue
            try:
                parent.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                play(episode)
            finally:
                os._exit(0)
