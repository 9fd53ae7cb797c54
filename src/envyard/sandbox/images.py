"""Images, which podman or Docker builds and keeps. For overlays they are flattened into cached folders."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache
from itertools import chain, takewhile
from operator import eq
from pathlib import Path
from time import monotonic
from typing import IO, NamedTuple

from envyard.sandbox import archives, thinning
from envyard.sandbox.box import USUAL_PATH, Image, own_folder
from envyard.sandbox.cache import admit, as_owner, hold, remove
from envyard.sandbox.users import ROOTS_FIRST_ID, Users, user_namespace
from envyard.util.errors import UsageError, one_line
from envyard.util.files import replace_file
from envyard.util.plain import digest
from envyard.util.system import off_the_clock

_LAYOUT = "images-3"  # of the cache
_MOST_LAYERS = 8  # under an image
_TRUSTED_FOR = 10  # seconds, after which a name may stand for another image
_LARGE, _COST_OF_A_FILE = 32 * 2**20, 2**15  # bytes

_digesting = threading.Lock()


@cache
def engine() -> str:
    for name in ("podman", "docker"):
        if shutil.which(name) and subprocess.run([name, "images"], capture_output=True).returncode == 0:
            return name
    raise UsageError("This needs podman, or Docker with its engine running. Try `apt install podman`.")


def ask_engine(failure: str, *arguments: str) -> str:
    done = subprocess.run([engine(), *arguments], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise UsageError(f"{failure}: {one_line(done.stdout + done.stderr)[-600:]}")
    return done.stdout


@lru_cache
def _digest_of(folder: Path, _stamps: str) -> str:
    """Hash a folder's names, modes and contents. It is read again only if `_stamps` change."""
    running = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        content = (
            os.fsencode(path.readlink())
            if path.is_symlink()
            else path.read_bytes()
            if path.is_file()
            else b""
        )
        running.update(
            repr((path.relative_to(folder).parts, path.lstat().st_mode & 0o170100, len(content))).encode()
        )
        running.update(content)
    return running.hexdigest()[:32]


def _named(name: str) -> Image:
    return _inspected(name, monotonic() // _TRUSTED_FOR)


@lru_cache
def _inspected(name: str, _period: float) -> Image:
    failure = (
        f'There is no Dockerfile in a folder "{name}", and no such local image. If it is one, pull it first'
    )
    [about] = json.loads(ask_engine(failure, "image", "inspect", "--", name))
    config = about["Config"]
    variables = {"PATH": USUAL_PATH} | dict(each.partition("=")[::2] for each in config.get("Env") or ())
    workdir, user = config.get("WorkingDir") or "/", config.get("User") or ""
    return Image(
        about["Id"].removeprefix("sha256:"), variables, workdir, user, config.get("Entrypoint") or ()
    )


def _stamps_of(source: str) -> list[tuple[str, int, int]]:
    """The path, the time of the last change and the size of all that a folder holds."""
    paths = (os.path.join(folder, name) for folder, *names in os.walk(source) for name in chain(*names))
    return [(ascii(path), (found := os.lstat(path)).st_ctime_ns, found.st_size) for path in paths]


def _tag_of(source: str) -> str | None:
    if not any(Path(source, name).is_file() for name in ("Dockerfile", "Containerfile")):
        return None
    stamps = digest(_stamps_of(source))
    with _digesting:  # since many episodes of one task start together
        return f"localhost/envyard:{_digest_of(Path(source).absolute(), stamps)}"


def in_engine(source: str) -> Image:
    """A local image by name, or the one that a Dockerfile's folder builds. Nothing is pulled."""
    if not (tag := _tag_of(source)):
        return _named(source)
    with _alone_with(tag.partition(":")[2] + "-build"):
        try:
            return _named(tag)
        except UsageError:
            never = ["--pull=never"] if engine() == "podman" else []
            failure = f"{source} could not be built. A base image must have been pulled first"
            ask_engine(failure, "build", *never, "--network=host", "--tag", tag, os.path.abspath(source))
            return _named(tag)


class _Flattened(NamedTuple):
    """What the cache keeps beside an image's files."""

    image: Image
    layers: list[str]  # the engine's hashes of them, which tell what it has in common with others
    under: dict[str, str]  # the entries that it lies over, from the top, with the ids of their images


def _stored(folder: Path) -> _Flattened | None:
    with suppress(FileNotFoundError):
        image, *rest = json.loads((folder / "image.json").read_text())
        return _Flattened(Image(*image), *rest)
    return None


def _holds_all(cache: Path, under: dict[str, str], held: ExitStack) -> bool:
    """Hold these entries, and tell whether each still has the image that it had."""
    for name in under:
        held.enter_context(hold(cache / name))
    return all((found := _stored(cache / name)) and found.image.id == was for name, was in under.items())


def flattened(source: str, held: ExitStack) -> tuple[Image, list[str]]:
    """Give an image's folders, from the top. They stay in the cache until `held` is closed.

    The engine's own layers are not used, since an overlay of those would show deleted files.
    """
    content = (_tag_of(source) or _named(source).id).rpartition(":")[2][:32]
    with user_namespace() as users, _alone_with(f"{content}-{users.is_ranged + users.from_root}") as folder:
        held.enter_context(hold(folder))
        if not ((stored := _stored(folder)) and _holds_all(folder.parent, stored.under, held)):
            remove(folder)
            stored = _flatten(source, folder, users, held)
            admit(folder)
        return stored.image, [str(folder.with_name(name) / "root") for name in (folder.name, *stored.under)]


def _flatten(source: str, folder: Path, users: Users, held: ExitStack) -> _Flattened:
    image, failure = in_engine(source), f"{source} could not be unpacked"
    folder.mkdir()
    container = ask_engine(failure, "create", "--network=none", image.id, "true").strip()
    with tempfile.TemporaryFile(dir=folder) as archive:
        try:
            subprocess.run([engine(), "export", container], stdout=archive, check=True)
        finally:
            ask_engine(failure, "rm", container)
        _extract(archive, folder / "root", users, failure)
    layers = json.loads(ask_engine(failure, "image", "inspect", "--format={{json .RootFS.Layers}}", image.id))
    with _alone_with(digest(layers[:1])):  # or related images that come together would miss each other
        under = _nearest(folder, layers)
        if under and _holds_all(folder.parent, under, held):
            roots = [folder.with_name(name) / "root" for name in (folder.name, *under)]
            with as_owner(folder) as prefix:
                command = [*prefix, sys.executable, "-IS", thinning.__file__, *map(str, roots)]
                if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                    raise UsageError(f"{failure}: {one_line(done.stderr)[-300:]}")
        else:
            under = {}
        replace_file(folder / "image.json", json.dumps(stored := _Flattened(image, layers, under)).encode())
    return stored


def _nearest(folder: Path, layers: list[str]) -> dict[str, str]:
    """Choose the entries for a new image to lie over: the one with most layers in common, and its own."""
    best, chosen = (0, 0), {}
    for other in folder.parent.glob(f"*{folder.name[-2:]}"):  # those that were made with the same ids
        if (found := _stored(other)) and len(found.under) < _MOST_LAYERS:
            rank = len([*takewhile(bool, map(eq, layers, found.layers))]), -len(found.under)
            if rank > best:
                best, chosen = rank, {other.name: found.image.id} | found.under
    return chosen


def as_a_layer(files: str, workdir: str, held: ExitStack) -> Path | None:
    """Give a cached root that has a large folder's files in the work folder, for workspaces to share."""
    stamps = _stamps_of(files)
    if sum(size + _COST_OF_A_FILE for *_, size in stamps) < _LARGE:
        return None  # copied, since the folders of a layer cannot be renamed
    with (
        user_namespace() as users,
        _alone_with(f"{digest(stamps, workdir)}-{users.is_ranged + users.from_root}") as folder,
    ):
        held.enter_context(hold(folder))
        if not (folder / "whole").exists():
            folder.mkdir(exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as archive:
                archives.pack(files, workdir, archive)
                _extract(archive, folder / "root", users, f"{files} could not be copied")
            (folder / "whole").touch()
            admit(folder)
        return folder / "root"


def _extract(archive: IO[bytes], root: Path, users: Users, failure: str) -> None:
    archive.seek(0)
    root.mkdir(exist_ok=True)
    if users.from_root:
        os.chown(root, ROOTS_FIRST_ID, ROOTS_FIRST_ID)
    root.chmod(0o755)
    owners = "--numeric-owner" if users.is_ranged else "--no-same-owner"
    command = [*users.enter, "tar", "-x", owners, "--anchored", "--exclude=dev/*"]
    done = subprocess.run(command, stdin=archive, cwd=root, capture_output=True, text=True, umask=0o022)
    if done.returncode:
        raise UsageError(f"{failure}: {one_line(done.stderr, 300)}")


@contextmanager
def _alone_with(name: str) -> Iterator[Path]:
    """A path in the cache. Only its user may enter there, as images hold setuid programs."""
    import fcntl

    cache = own_folder() / _LAYOUT
    cache.mkdir(0o700, parents=True, exist_ok=True)
    with off_the_clock(), open(cache / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield cache / name
