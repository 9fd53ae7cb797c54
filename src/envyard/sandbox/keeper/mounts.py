"""A workspace's file system. Paths here are relative to the stage, a tmpfs that only the keeper sees.

source/N   a folder or a file of the host's, read-only
under/N/M  the folders that layer N lies over
mask/N     lies over layer N, and leaves out what is masked
disk/NAME  this keeper's upper folders, beside those of other keepers
raw/VIEW   the overlays of one view
root/VIEW  the same, with devices and visible paths: what its processes see
"""

import os
import stat
from contextlib import ExitStack, suppress

from envyard.sandbox.jobs.linux import NO_PROGRAMS, NO_SETUID_OR_DEVICES, READ_ONLY, mount
from envyard.sandbox.keeper import files
from envyard.sandbox.keeper.linux import bind, bind_paths, inside, open_in, open_path
from envyard.sandbox.keeper.wire import Layer

INERT = NO_SETUID_OR_DEVICES | NO_PROGRAMS

_STAGE = "/dev/shm"  # a folder that every machine has, and of which a workspace shows nothing
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"}
_LINKS |= {name: f"/proc/self/fd/{number}" for number, name in enumerate(("stdin", "stdout", "stderr"))}
# A folder of the machine's belongs to an id from outside, so it is writable only if the mask has it too.
_WRITABLE = "bin sbin lib share include src local".split()
_WRITABLE += [f"local/{name}" for name in _WRITABLE[:-1]]
_BARE_FOLDERS = ("etc", "home", "opt", "root", "run", "srv", "tmp", "var/log", "var/tmp")
_BARE_FILES = {
    "etc/passwd": b"root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n",
    "etc/group": b"root:x:0:\nnogroup:x:65534:\n",
}


def set_stage(disk: str, layers: list[Layer], visible: list[str], owner: int) -> None:
    """Bring what is needed of the host into the stage, and go there."""
    with ExitStack() as stack:
        sources = [*(layer.source or os.devnull for layer in layers), *visible]
        places = {"disk": disk} | {f"source/{number}": path for number, path in enumerate(sources)}
        places |= {
            f"under/{n}/{at}": path for n, each in enumerate(layers) for at, path in enumerate(each.under)
        }
        fds = {name: stack.enter_context(open_path(path)) for name, path in places.items()}
        mount(b"tmpfs", _STAGE.encode(), 0, b"mode=755,uid=%d,gid=%d" % (owner, owner))
        os.chdir(_STAGE)
        for name, fd in fds.items():
            files.make_place(os.path.abspath(name), stat.S_ISDIR(os.fstat(fd).st_mode))
            with open_path(name) as place:
                bind(fd, place, read_only=name != "disk")


def make_masks(layers: list[Layer]) -> None:
    for number, layer in enumerate(layers):
        os.makedirs(mask := f"mask/{number}")
        if layer.point == "/" and len(layers) > 1:  # an image is the only layer
            _furnish(mask, layers)
        elif layer.point != "/":
            for name in _WRITABLE:
                if os.path.isdir(path := f"source/{number}/{name}") and not os.path.islink(path):
                    os.makedirs(f"{mask}/{name}", exist_ok=True)
        for path in layer.masked:
            files.remove(f"{mask}/{path}")
            os.makedirs(os.path.dirname(f"{mask}/{path}"), exist_ok=True)
            os.mknod(f"{mask}/{path}", stat.S_IFCHR)


def _furnish(root: str, layers: list[Layer]) -> None:
    for folder in (*_BARE_FOLDERS, *(layer.point for layer in layers)):
        os.makedirs(f"{root}/{folder}", exist_ok=True)
    for path, content in _BARE_FILES.items():
        files.write(f"{root}/{path}", content)
    for folder in ("tmp", "var/tmp"):
        os.chmod(f"{root}/{folder}", 0o1777)
    os.symlink("../run", f"{root}/var/run")
    for name in ("bin", "sbin", "lib", "lib32", "lib64"):
        if os.path.islink(f"/{name}"):
            os.symlink(os.readlink(f"/{name}"), f"{root}/{name}")


def overlay(raw: str, layers: list[Layer], marked: str | None, storage: str | None) -> dict[str, str]:
    """Mount the layers at `raw`, with any changes in `marked` over them. Gives the new upper folders."""
    os.makedirs(raw)
    uppers: dict[str, str] = {}
    for number, layer in enumerate(layers):
        lowers = ([f"{marked}/{number}"] if marked else []) + [f"mask/{number}"]
        lowers += [f"source/{number}"] if layer.source else []
        lowers += [f"under/{number}/{at}" for at in range(len(layer.under))]
        options = "userxattr,lowerdir=" + ":".join(lowers)
        if storage:
            os.makedirs(upper := f"{storage}/{number}")
            os.mkdir(f"{upper}.work")
            options += (
                f",upperdir={upper},workdir={upper}.work,volatile"  # or unmounting syncs the whole disk
            )
        try:
            mount(b"overlay", os.fsencode(raw + layer.point), 0, options.encode())
        except OSError:
            if layer.point == "/":
                raise
            # The kernel lets no user make an overlay of a folder that has mounts below it.
            bind_paths(f"source/{number}", raw + layer.point)
            _cover(raw, [os.path.join(layer.point, path) for path in layer.masked])
        else:
            uppers |= {layer.point: upper} if storage else {}
    return uppers


def _cover(root: str, paths: list[str]) -> None:
    """Put something empty in the place of each."""
    with open_path(root) as top:
        for path in paths:
            # What the keeper cannot reach, no process inside can.
            with suppress(FileNotFoundError, PermissionError), open_in(top, path, follows=True) as place:
                is_folder = stat.S_ISDIR(os.fstat(place).st_mode)
                files.make_place(empty := os.path.abspath(f"empty-{is_folder}"), is_folder)
                with open_path(empty) as nothing:
                    bind(nothing, place, read_only=True)


def assemble(raw: str, root: str, visible: dict[str, str], hidden: list[str]) -> None:
    """`visible` has the place in the stage for each path."""
    kinds = {path: os.path.isdir(source) for path, source in visible.items()}
    with inside(raw):
        for path in ("/dev", "/dev/shm", "/proc", "/sys"):
            if os.path.islink(path):
                os.unlink(path)
            files.make_place(path, True)
        os.chmod("/dev/shm", 0o1777)
        for path, is_folder in kinds.items():
            files.make_place(path, is_folder)
    os.makedirs(root)
    bind_paths(raw, root)
    _add_devices(raw, f"{root}/dev")
    with suppress(OSError):  # the host's own may be partly covered, and then no other is allowed
        mount(b"sysfs", f"{root}/sys".encode(), READ_ONLY | INERT)
    with open_path(root) as top:
        for path in sorted(visible):
            with open_path(visible[path]) as source, open_in(top, path, follows=True) as place:
                bind(source, place)
    _cover(root, hidden)


def _add_devices(raw: str, dev: str) -> None:
    mount(b"tmpfs", dev.encode(), NO_SETUID_OR_DEVICES, b"mode=755,size=64k,nr_inodes=64")
    for name in _DEVICES:
        files.write(f"{dev}/{name}", b"")
        bind_paths(f"/dev/{name}", f"{dev}/{name}")
    for name, target in _LINKS.items():
        os.symlink(target, f"{dev}/{name}")
    for name in ("pts", "shm"):
        os.mkdir(f"{dev}/{name}")
    mount(b"devpts", f"{dev}/pts".encode(), NO_PROGRAMS, b"newinstance,ptmxmode=666,mode=620,max=64")
    with open_path(raw) as top, open_in(top, "/dev/shm") as source, open_path(f"{dev}/shm") as place:
        bind(source, place)


def add_proc(root: str) -> None:
    """Mount a /proc of the caller's own processes, with the files that could change the host read-only."""
    mount(b"proc", f"{root}/proc".encode(), INERT)
    for name in ("sys", "sysrq-trigger", "irq", "bus"):
        with suppress(FileNotFoundError):
            bind_paths(f"{root}/proc/{name}", f"{root}/proc/{name}", read_only=True)
