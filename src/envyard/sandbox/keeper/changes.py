"""What has changed in a workspace, as its overlays' upper folders show it; and copying that to another."""

import errno
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from envyard.sandbox.jobs.linux import call
from envyard.sandbox.keeper import files
from envyard.sandbox.keeper.linux import bind, closing, inside, open_in, open_path
from envyard.sandbox.keeper.wire import Change

Stamps = dict[str, tuple[int, ...]]  # by which a file is known to be as it was

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_FOLDER = os.O_RDONLY | os.O_DIRECTORY

_WRITTEN = 0x2 | 0x8 | 0x80 | 0x100  # modified, closed after writing, moved here, or created
_OVERFLOWED = 0x4000
_MOST_FOLDERS = 4000
_EVENT = struct.Struct("iIII")


def walk(folder: str) -> Iterator[tuple[str, os.stat_result | None]]:
    """Everything in an upper folder, parents first. A folder that lies too deep to be named gives None."""
    with open_path(folder) as root:
        yield "", os.fstat(root)
        waiting = [""]
        while waiting:
            try:
                with open_in(root, parent := waiting.pop(), _FOLDER) as fd:
                    for name in os.listdir(fd):
                        with suppress(FileNotFoundError):
                            path, found = os.path.join(parent, name), os.lstat(name, dir_fd=fd)
                            waiting += [path] if stat.S_ISDIR(found.st_mode) else []
                            yield path, found
            except OSError as error:
                if error.errno == errno.ENAMETOOLONG:
                    yield parent, None


def entries(uppers: dict[str, str]) -> Iterator[tuple[str, os.stat_result]]:
    """What the upper folders hold, by its path in the workspace, less their marks of deletion."""
    for point, upper in uppers.items():
        for path, found in walk(upper):
            if found and not stat.S_ISCHR(found.st_mode):
                yield os.path.join(point, path).rstrip("/") or "/", found


def stamp(found: os.stat_result) -> tuple[int, ...]:
    if stat.S_ISDIR(found.st_mode):
        return found.st_mode, found.st_uid, found.st_gid
    return found.st_ino, found.st_ctime_ns, found.st_size


def find(now: str, uppers: dict[str, str], before: str, stamps: Stamps) -> list[Change]:
    """How the root `now` differs from the root `before`. The cost follows the size of the upper folders."""
    found = []
    with open_path(now) as new, open_path(before) as old:
        for path, entry in entries(uppers):
            kind = _KINDS.get(stat.S_IFMT(entry.st_mode), "other")
            if kind == "folder" and (names := _names(old, path)):
                found += [Change(os.path.join(path, n), "deleted", True) for n in names - _names(new, path)]
            if kind == "other" or stamps.get(path) != stamp(entry):
                was = _stat(old, path)
                if not (was and kind == "folder" and (path in uppers or stamp(was) == stamp(entry))):
                    found.append(Change(path, kind, bool(was)))
    with inside(now):
        return sorted(filter(None, map(_with_target, found)))


def _with_target(change: Change) -> Change | None:
    if change.kind != "link":
        return change
    try:
        return change._replace(target=os.readlink(change.path), leads_to=os.path.realpath(change.path))
    except (OSError, RecursionError):
        return None


def _names(root: int, path: str) -> set[str]:
    with suppress(OSError), open_in(root, path, _FOLDER) as fd:
        return set(os.listdir(fd))
    return set()


def _stat(root: int, path: str) -> os.stat_result | None:
    with suppress(OSError), open_in(root, path) as fd:
        return os.fstat(fd)
    return None


def apply(changes: list[Change], source: str, target: str) -> None:
    """Make these changes under the root `target`.

    Processes may still be at work under `source`, so a path is taken only as the kind that it was listed as.
    """
    copies: dict[tuple[int, int], str] = {}
    made, folders = [], {"/"}
    with open_path(source) as root, inside(target):
        for change in changes:
            try:
                parent = os.path.dirname(change.path)
                if parent not in folders and os.path.realpath(parent) != parent:
                    continue  # a change to a folder above it was left out
                folders |= {parent, change.path} if change.kind == "folder" else {parent}
                if found := _make(change, root, copies):
                    made.append((change.path, found))
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM):
                    raise
        for path, found in reversed(made):
            with suppress(OSError):
                files.set_attributes(path, found.st_mode, found.st_uid, found.st_gid, found.st_mtime_ns)


def _make(change: Change, root: int, copies: dict[tuple[int, int], str]) -> os.stat_result | None:
    path = change.path
    if change.kind != "folder" or os.path.islink(path) or not os.path.isdir(path):
        files.remove(path)
    if change.kind == "deleted":
        return None
    with open_in(root, path, os.O_RDONLY | os.O_NONBLOCK if change.kind == "file" else os.O_PATH) as fd:
        found = os.fstat(fd)
        if _KINDS.get(stat.S_IFMT(found.st_mode), "other") != change.kind:
            return None
        if change.kind == "folder":
            os.makedirs(path, exist_ok=True)
        elif change.kind == "link":
            os.symlink(change.target, path)
        elif stat.S_ISFIFO(found.st_mode):
            os.mkfifo(path)
        elif change.kind == "other":  # only the very same socket reaches whoever listens to it
            files.write(path, b"")
            with open_path(path) as place:
                bind(fd, place)
            return None
        elif (first := copies.setdefault((found.st_dev, found.st_ino), path)) != path:
            os.link(first, path)
        else:
            _copy_file(fd, path, found.st_size)
    return found


def _copy_file(source: int, path: str, size: int) -> None:
    """Copy a sparse file, keeping its holes."""
    with closing(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)) as target:
        os.ftruncate(target, size)
        end = 0
        while end < size:
            try:
                start = os.lseek(source, end, os.SEEK_DATA)
                end = min(os.lseek(source, start, os.SEEK_HOLE), size)
            except OSError:  # only a hole is left
                break
            files.copy(source, target, os.lseek(target, start, os.SEEK_SET), max(0, end - start))
        for name in os.listxattr(source):
            with suppress(OSError):
                os.setxattr(target, name, os.getxattr(source, name))


class Watch:
    """Notes every path that is written in some folders, even one that is gone again when somebody looks."""

    def __init__(self, root: str, folders: list[str]) -> None:
        self._fd = call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        self._folders: dict[int, str] = {}
        with inside(root):
            waiting = list(folders)
            for folder in islice(waiting, _MOST_FOLDERS):  # which grows, so the shallow ones come first
                with suppress(OSError):
                    self._folders[call("inotify_add_watch", self._fd, os.fsencode(folder), _WRITTEN)] = folder
                    waiting += [
                        each.path for each in os.scandir(folder) if each.is_dir(follow_symlinks=False)
                    ]
        self.written: set[str] = set()

    def read(self) -> None:
        """Call it often. If events were lost even so, "/" counts as written."""
        with suppress(BlockingIOError):
            for _ in range(100):
                data, at = os.read(self._fd, 1 << 16), 0
                while at < len(data):
                    number, kinds, _, size = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + size
                    name = os.fsdecode(data[at - size : at].rstrip(b"\0"))
                    self.written.add(
                        "/" if kinds & _OVERFLOWED else os.path.join(self._folders[number], name)
                    )

    def close(self) -> None:
        os.close(self._fd)
