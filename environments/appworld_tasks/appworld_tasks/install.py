"""Unpacking the engine's apps, and getting a root of data. Nothing that exists is replaced."""

import fcntl
import os
import shutil
import tempfile
import traceback
import urllib.request
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path

import envyard as ey
from appworld_tasks import roots

_REINSTALL = "Delete the module's venv, and run `envyard setup appworld-tasks`."


def unpack_apps() -> None:
    import appworld

    package = Path(appworld.__file__).parent
    files = [package / "apps" / app / name for app in roots.APPS for name in ("apis.py", "models.py")]
    with _locked(package):
        if not any(map(roots.fault_of, files)):
            return
        if fault := roots.fault_of(package / ".source/apps.bundle"):
            raise ey.UsageError(f"AppWorld's apps cannot be unpacked: {fault}. {_REINSTALL}")
        _unpack(package / ".source/apps.bundle", package)
    if found := [fault for fault in map(roots.fault_of, files) if fault]:
        raise ey.UsageError(f"AppWorld's apps are incomplete: {roots.listed(found)}. {_REINSTALL}")


def ensure_data(root: Path, bundle: str | None) -> None:
    """Fetch the official data unless the root has some. The engine's own command would delete that."""
    from appworld.common.constants import DB_VERSION
    from appworld.download import S3_BASE_URL

    source = bundle or f"{S3_BASE_URL}data-{DB_VERSION}.bundle"
    with _staging(root) as stage:
        if stage:
            _fetch(source, stage / "data.bundle")
            if fault := roots.fault_of(stage / "data.bundle"):
                raise ey.UsageError(fault.replace(str(stage / "data.bundle"), source) + ".")
            _unpack(stage / "data.bundle", stage, source)
            if found := roots.faults(stage, roots.SPLITS):
                inside = roots.listed(found).replace(f"{stage}/", "")
                raise ey.UsageError(f"{source} is incomplete: {inside}. Nothing was installed.")
    roots.require(root, () if roots.is_demo(root) else roots.SPLITS)


def ensure_demo(root: Path) -> None:
    with _staging(root) as stage:
        if stage and not (child := os.fork()):  # building leaves its databases in the process
            try:
                from appworld_tasks.demo.build import build

                build(stage)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        if stage and os.waitpid(child, 0)[1]:
            raise ey.UsageError(f"The demo could not be built in {root}. The log has the traceback.")
    if found := roots.faults(root):
        raise ey.UsageError(f"The demo is damaged: {roots.listed(found)}. Delete {root} to build it again.")


@contextmanager
def _staging(root: Path) -> Iterator[Path | None]:
    """A folder whose `data` becomes the root's if all goes well; None if the root has data."""
    root.mkdir(parents=True, exist_ok=True)
    with _locked(root):
        if os.path.lexists(root / "data"):
            yield None
            return
        with tempfile.TemporaryDirectory(prefix=".staging-", dir=root) as stage:
            yield Path(stage)
            Path(stage, "data").rename(root / "data")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _fetch(source: str, file: Path) -> None:
    is_url = source.startswith(("http://", "https://"))
    print(f"Fetching {source}", flush=True)
    try:
        with (
            urllib.request.urlopen(source, timeout=60) if is_url else open(source, "rb") as stream,
            file.open("wb") as copy,
        ):
            shutil.copyfileobj(stream, copy)
    except (OSError, ValueError, HTTPException) as error:
        raise ey.UsageError(
            f"""Cannot fetch {source}: {error}. If you have a copy, name it with -a '{{"bundle": "PATH"}}'."""
        ) from None


def _unpack(bundle: Path, folder: Path, name: str | None = None) -> None:
    from appworld.common.constants import PASSWORD, SALT
    from appworld.common.utils import unpack_bundle

    try:
        unpack_bundle(str(bundle), str(folder), PASSWORD, SALT)
    except (zipfile.BadZipFile, ValueError) as error:
        raise ey.UsageError(f"{name or bundle} is cut short, or is no AppWorld bundle ({error}).") from None
