"""The system calls with which a keeper makes a workspace, and reaches into it safely."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from envyard.sandbox.jobs.linux import call, install_filter

NEW_USERS, NEW_HOSTNAME, OWN_ROOT_AND_FOLDER = 0x10000000, 0x4000000, 0x200
ALL_PRIVATE, REMOUNT = 0x44000, 0x20

_OPEN_TREE, _MOVE_MOUNT, _OPENAT2, _MOUNT_SETATTR = 428, 429, 437, 442
_FALLOCATE = {"x86_64": 285, "aarch64": 47}
_EMPTY_PATH, _RECURSIVE = 0x1000, 0x8000
_IN_ROOT, _NO_LINKS = 0x10, 0x4
_SET_DUMPABLE, _DROP_FROM_BOUNDS = 4, 24


@contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def open_path(path: str) -> AbstractContextManager[int]:
    return closing(os.open(path, os.O_PATH))


def open_in(
    root: int, path: str, flags: int = os.O_PATH, follows: bool = False
) -> AbstractContextManager[int]:
    """Open a path as if `root` were the root, so that no link and no race can lead out of it."""
    flags |= os.O_CLOEXEC | (0 if follows else os.O_NOFOLLOW)
    how = struct.pack("3Q", flags, 0, _IN_ROOT | (0 if follows else _NO_LINKS))
    return closing(call("syscall", _OPENAT2, root, os.fsencode(path or "."), how, ctypes.c_size_t(len(how))))


@contextmanager
def inside(root: str) -> Iterator[None]:
    """Make `root` this thread's root directory within the block."""
    with open_path("/") as outside, open_path(".") as here:
        os.chroot(root)
        try:
            os.chdir("/")
            yield
        finally:
            os.fchdir(outside)
            os.chroot(".")
            os.fchdir(here)


def bind(source: int, target: int, read_only: bool = False) -> None:
    """Show one open path, with all that is mounted below it, in the place of another."""
    flags = 1 | os.O_CLOEXEC | _EMPTY_PATH | _RECURSIVE
    with closing(call("syscall", _OPEN_TREE, source, b"", flags)) as tree:
        if read_only:
            wanted, size = struct.pack("4Q", 1, 0, 0, 0), ctypes.c_size_t(32)
            call("syscall", _MOUNT_SETATTR, tree, b"", _EMPTY_PATH | _RECURSIVE, wanted, size)
        call("syscall", _MOVE_MOUNT, tree, b"", target, b"", 0x44)


def bind_paths(source: str, target: str, read_only: bool = False) -> None:
    with open_path(source) as old, open_path(target) as new:
        bind(old, new, read_only)


def unmount(path: str) -> None:
    call("umount2", os.fsencode(path), 2)  # once nothing uses it


def become_root(path: str) -> None:
    """Make a mount the root of this mount namespace, and drop all others."""
    os.chdir(path)
    call("pivot_root", b".", b".")
    unmount(".")
    os.chdir("/")


def enter(namespace: int) -> None:
    call("setns", namespace, 0)


def set_inspectable(is_so: bool) -> None:
    call("prctl", _SET_DUMPABLE, int(is_so), 0, 0, 0)


def keep_only(capabilities: set[int]) -> None:
    """Drop all other capabilities, for every program that this process becomes."""
    for number in {*range(64)} - capabilities:
        with suppress(OSError):  # this kernel has fewer
            call("prctl", _DROP_FROM_BOUNDS, number, 0, 0, 0)


def refuse_allocations_over(size: int) -> None:
    """`fallocate` takes any amount of disk at once, before a quota that is only watched could stop it."""
    load, equals, exceeds, give = 0x20, 0x15, 0x25, 0x06
    high, low = divmod(size, 2**32)
    program = [(load, 0, 0, 0), (equals, 0, 6, _FALLOCATE[os.uname().machine])]
    program += [(load, 0, 0, 44), (exceeds, 3, 0, high), (equals, 0, 3, high)]
    program += [(load, 0, 0, 40), (exceeds, 0, 1, low)]
    program += [(give, 0, 0, 0x50000 | errno.ENOSPC), (give, 0, 0, 0x7FFF0000)]
    install_filter(b"".join(struct.pack("HBBI", *instruction) for instruction in program))


def read(path: str) -> bytes:
    """A small file of the kernel's, or nothing if it has gone."""
    try:
        with open(path, "rb", 0) as file:
            return file.readall()
    except OSError:
        return b""


def write(path: str, text: object) -> None:
    with open(path, "wb", 0) as file:
        file.write(str(text).encode())
