"""A process that forks a keeper for each connection of its owner's, and a keeper's life from start to end.

A keeper is the first process of its own pid namespace, so whatever ends it ends all of the workspace.
"""

import ctypes
import errno
import gc
import os
import select
import signal
import socket
import struct
import sys
import tarfile
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder

from envyard.sandbox.jobs.linux import NEW_IPC, NEW_MOUNTS, NEW_NETWORK, NEW_PIDS, call, mount, pidfd
from envyard.sandbox.keeper import linux, mounts, processes, wire
from envyard.sandbox.keeper.requests import Keeper, Opened, Plan
from envyard.sandbox.keeper.view import set_up_network

_SET_SUBREAPER = 36
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE)


def main(owner: int) -> None:
    """Standard input is the listening socket."""
    listener, owners_end = socket.socket(fileno=os.dup(0)), pidfd(owner)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    call("prctl", _SET_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    _rename("workspace")
    for name in ("array", "warnings"):  # which some versions of socket and tarfile import late
        import_module(name)
    sys.meta_path.remove(PathFinder)  # inside a workspace, an import would load its code
    gc.freeze()  # or a collection would copy its pages into each fork
    while owners_end not in select.select([listener.fileno(), owners_end], [], [])[0]:
        with listener.accept()[0] as sock:
            credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("3i", credentials)[0] == owner and not os.fork():
                try:
                    listener.close()
                    _keep(sock)
                finally:
                    os._exit(0)


def _rename(name: str) -> None:
    """A workspace's first process is a fork of this one, whose command line has paths of the host."""
    start, end = map(int, linux.read("/proc/self/stat").rpartition(b")")[2].split()[45:47])
    ctypes.memmove(start, name.encode().ljust(end - start, b"\0"), end - start)
    linux.write("/proc/self/comm", name)


def _keep(sock: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    fields, [users] = wire.receive(sock)
    plan, keeper = Plan(*fields), None
    plan = plan._replace(layers=[wire.Layer(*each) for each in plan.layers])
    try:
        pid = _move_in(plan, users)
        keeper = Keeper(plan)
        keeper.begin()
        wire.send(sock, (None, pid))
        _serve(keeper, sock)
    except Exception as error:
        is_forbidden = isinstance(error, OSError) and error.errno not in _SHORTAGES
        with suppress(OSError):
            wire.send(sock, (("forbidden" if is_forbidden else "fault", f"{error}"), None))
    finally:
        if keeper:
            assert os.getpid() == 1  # so that the signal reaches only this workspace's processes
            processes.kill(-1)
            with suppress(ChildProcessError):
                while os.wait():
                    pass
            keeper.storage.close()


def _move_in(plan: Plan, users: int) -> int:
    """Become the first process of new namespaces, and give the pid that it has outside."""
    os.umask(0o022)
    if plan.first_id is None:
        linux.enter(users)
    call("unshare", NEW_MOUNTS)
    mount(b"none", b"/", linux.ALL_PRIVATE)
    mounts.set_stage(plan.disk, plan.layers, plan.visible, plan.first_id or 0)
    if plan.first_id is not None:  # only the host's root could reach all of those
        linux.enter(users)
        os.setgroups([])
        os.setgid(0)
        os.setuid(0)
        linux.set_inspectable(True)
    os.close(users)
    call("unshare", NEW_MOUNTS | NEW_PIDS | NEW_NETWORK | NEW_IPC | linux.NEW_HOSTNAME)
    if os.fork():
        os._exit(0)
    pid = int(os.readlink("/proc/self"))
    mount(b"proc", b"/proc", mounts.INERT)
    socket.sethostname("workspace")
    set_up_network()
    for name, most in {"shmall": plan.memory // os.sysconf("SC_PAGESIZE"), "msgmni": 256}.items():
        with suppress(OSError):
            linux.write(f"/proc/sys/kernel/{name}", most)
    linux.refuse_allocations_over(plan.storage)
    return pid


def _serve(keeper: Keeper, sock: socket.socket) -> None:
    while True:
        try:
            (name, view, *arguments), fds = wire.receive(sock)
        except (EOFError, ConnectionError):
            return
        for fd in fds:
            os.set_inheritable(fd, False)
        failure = answer = None
        try:
            answer = getattr(keeper, name)(view, *arguments, *fds)
        except OSError as error:
            failure = error.errno, error.strerror or str(error)
        except (
            ValueError,
            RecursionError,
            tarfile.TarError,
        ) as error:  # which a workspace's files can bring about
            failure = errno.EINVAL, str(error)
        if fault := keeper.fault:
            failure = "fault", fault  # type: ignore[assignment]
        opened = [answer.fd] if isinstance(answer, Opened) else []
        wire.send(sock, (failure, None if opened else answer), opened)
        for fd in (*fds, *opened):
            os.close(fd)
