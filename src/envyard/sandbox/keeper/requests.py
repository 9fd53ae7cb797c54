"""What an owner can ask of its keeper. Each public method takes the number of a view, and any open files."""

import errno
import os
import socket
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from envyard.sandbox.keeper import changes, files, linux, mounts, processes, relay
from envyard.sandbox.keeper.limits import Quota, Watchdog
from envyard.sandbox.keeper.linux import inside, open_in, open_path
from envyard.sandbox.keeper.machine import Storage
from envyard.sandbox.keeper.view import View
from envyard.sandbox.keeper.wire import Change, Layer


class Plan(NamedTuple):
    name: str
    disk: str  # the host's folder for all keepers' storage
    first_id: int | None  # the host's id for the workspace's root, if the owner is the host's root
    layers: list[Layer]
    visible: list[str]
    hidden: list[str]  # inside those
    memory: int
    storage: int
    processes: int
    cpus: list[int]


class Opened(NamedTuple):
    """An answer that is an open file."""

    fd: int


class Keeper:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._names = plan, count()
        self._visible = {path: f"source/{len(plan.layers) + at}" for at, path in enumerate(plan.visible)}
        self._marked: str | None = None
        self._stamps: changes.Stamps = {}
        self._watches: dict[int, changes.Watch] = {}
        self.storage = Storage(plan.name)
        self.views: dict[int, View] = {}
        self.quotas: dict[int, Quota] = {}

    @property
    def fault(self) -> str:
        """What has befallen the workspace through no doing of its own."""
        if any(view.was_ended for view in self.views.values()):
            return "The workspace was killed from outside."
        return next((each.fault for each in self.quotas.values() if each.fault), "")

    def begin(self) -> None:
        mounts.make_masks(self._plan.layers)
        try:
            self.views[0] = self._new_view(self._plan.storage)
        except OSError:
            self.storage.is_usable = False
            self.views[0] = self._new_view(self._plan.storage)
        self.views[0].users = processes.inner_users(self._plan.processes)
        self.quotas[0] = Quota(self.views[0], self._plan.memory)
        self._watchdog = Watchdog(self.quotas)
        self._namespaces(0)

    def _new_view(self, size: int) -> View:
        name = str(next(self._names))
        folder, watched = self.storage.folder(name, size)
        uppers = mounts.overlay(f"raw/{name}", self._plan.layers, self._marked, folder)
        return View(name, folder, uppers, watched)

    def _namespaces(self, view: int) -> processes.Namespaces:
        with self._watchdog.lock:
            return self.views[view].open(self._visible, self._plan.hidden)

    def spawn(self, view: int, command: Any, *fds: int) -> int:
        self._watchdog.wake()
        most = self._plan.processes * (2 if view else 1)  # the first view's count against a branch's too
        return processes.spawn(command, fds, self._namespaces(view), most, self._plan.cpus)

    def exit_code(self, view: int, pid: int) -> int | None:
        self._watchdog.wake()
        for watch in self._watches.values():
            watch.read()
        return processes.exit_code(pid)

    def notices(self, view: int) -> list[str]:
        """What the limits have done since this was last asked."""
        quota = self.quotas[view]
        with self._watchdog.lock:
            quota.check_disk({})
            notices, quota.notices = sorted(quota.notices), set()
        return notices

    def signal(self, view: int, pid: int, how: int) -> None:
        if processes.exit_code(pid) is None:
            processes.kill(pid, how)

    def kill_after(self, view: int, last: int) -> None:
        if last:
            return self.views[view].kill_after(last)
        with self._watchdog.lock:
            return self.views[view].stop()

    def listen(self, view: int) -> Opened:
        return Opened(socket.create_server(("127.0.0.1", 0)).detach())

    def open(self, view: int, path: str) -> Opened:
        with inside(self.views[view].root):
            return Opened(files.open_plain(path, os.O_RDONLY))

    def write(self, view: int, path: str, content: bytes) -> None:
        with inside(self.views[view].root):
            files.write(path, content)
        self._check_room(view)

    def remove(self, view: int, path: str) -> None:
        with inside(self.views[view].root):
            files.remove(path)

    def pack(self, view: int, path: str, excluded: list[str], fd: int) -> None:
        with open(fd, "wb", closefd=False) as archive, inside(self.views[view].root):
            files.pack(path, excluded, self._plan.storage, archive)

    def unpack(self, view: int, fd: int) -> None:
        with open(fd, "rb", closefd=False) as archive, inside(self.views[view].root):
            files.unpack(archive)
        self._check_room(view)

    def _check_room(self, view: int) -> None:
        quota = self.quotas[view]
        with self._watchdog.lock:
            quota.check_disk({})
            if cuts := {each for each in quota.notices if each.startswith("No space")}:
                quota.notices -= cuts
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def mark(self, view: int) -> None:
        """Copy what the first view has changed so far into a layer, on which branches will lie."""
        first, self._marked = self.views[0], None
        stamps = {path: changes.stamp(found) for path, found in changes.entries(first.uppers)}
        copy = self._new_view(self._room)
        so_far = changes.find(first.raw, first.uppers, copy.raw, {})
        changes.apply([each for each in so_far if each.kind != "other"], first.raw, copy.raw)
        copy.close()
        self._marked, self._stamps, self._before = copy.storage, stamps, f"raw/before-{copy.name}"
        mounts.overlay(self._before, self._plan.layers, self._marked, None)

    @property
    def _room(self) -> int:
        """Work out the storage for a full copy of the first view's changes, with room for more."""
        return 2 * self._plan.storage + 2**30

    def changes(self, view: int) -> list[tuple[Any, ...]]:
        first = self.views[0]
        return [tuple(each) for each in changes.find(first.raw, first.uppers, self._before, self._stamps)]

    def branch(self, view: int, has_own_network: bool) -> tuple[int, int]:
        """Gives the new view's number, and the descriptor of its network namespace."""
        new = self._new_view(self._room)
        if has_own_network:
            new.leave_the_network()
            new.helpers.append(relay.start(new.network))
        with self._watchdog.lock:
            self.views[int(new.name)], self.quotas[int(new.name)] = new, Quota(new, self._plan.memory)
        return int(new.name), new.network

    def apply(self, view: int, listed: list[Any]) -> None:
        changes.apply([Change(*each) for each in listed], self.views[0].raw, self.views[view].raw)

    def join(self, view: int, folders: list[str], watched: list[str]) -> None:
        first, branch = self.views[0], self.views[view]
        self._watches[view] = changes.Watch(first.raw, watched)
        with open_path(first.raw) as live, open_path(branch.raw) as own:
            for folder in sorted(folders):
                with (
                    suppress(OSError),  # one of them has no such folder
                    open_in(live, folder, os.O_PATH | os.O_DIRECTORY) as source,
                    open_in(own, folder, os.O_PATH | os.O_DIRECTORY) as place,
                ):
                    linux.bind(source, place)
        first.hide_others()
        branch.joined = first

    def written(self, view: int) -> list[str]:
        self._watches[view].read()
        return sorted(self._watches[view].written)

    def close(self, view: int) -> None:
        with self._watchdog.lock:
            ended, _ = self.views.pop(view), self.quotas.pop(view)
        if view in self._watches:
            self._watches.pop(view).close()
        ended.close()
        self.storage.drop(ended.storage)
