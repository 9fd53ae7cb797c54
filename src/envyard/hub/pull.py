"""Fetching a module from the Prime hub, without losing any local change."""

import hashlib
import re
import shutil
import tempfile
from pathlib import Path

from msgspec import Struct

from envyard.hub.prime import prime
from envyard.modules.module import Module
from envyard.util.errors import UsageError
from envyard.util.files import read_object, read_stored, writing_to
from envyard.util.plain import dumps

FORMAT_VERSION = 1
SLUG = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(@\w[\w.+!-]*)?", re.ASCII)
_MANIFEST = Path(".prime", "envyard-pull.json")


class Manifest(Struct, frozen=True):
    """The files that the last pull wrote, so that the next can tell what the user has changed."""

    origin: str
    files: dict[str, str]
    format_version: int = FORMAT_VERSION


def folder_name(slug: str) -> str:
    if not (parts := SLUG.fullmatch(slug)):
        raise UsageError(f'"{slug}" is not a name on the hub. Write OWNER/NAME, or OWNER/NAME@VERSION.')
    return re.sub(r"\W", "_", parts[2].lower())


def download(slug: str, folder: Path) -> str:
    """Download a module into a new folder, and give its slug with the exact version."""
    prime("env", "pull", slug, "--target", str(folder), cwd=folder.parent)
    version = read_object(folder / ".prime" / ".env-metadata.json")["version"]
    return f"{slug.partition('@')[0]}@{version}"


def pull(slug: str, target: Path) -> str:
    """Create or update `target`. Files that were added there, such as saved runs, stay."""
    before = _last_pull(target, slug)
    with tempfile.TemporaryDirectory(prefix="envyard-") as scratch:
        fresh = Path(scratch, folder_name(slug))
        origin = download(slug, fresh)
        names = (path.relative_to(fresh).as_posix() for path in fresh.rglob("*") if path.is_file())
        after = {name: _hash(fresh / name) or "" for name in names if not name.startswith(".prime/")}
        changed = [
            name
            for name in sorted({*before, *after})
            if _hash(target / name) not in (before.get(name), after.get(name))
        ]
        if changed:
            raise UsageError(
                f"{target} has local changes, in {', '.join(changed[:10])}. Nothing was written. "
                "Move them away, or pull into another folder with -o."
            )
        with writing_to(target):
            shutil.copytree(fresh, target, dirs_exist_ok=True)
            for name in before.keys() - after.keys():
                (target / name).unlink(missing_ok=True)
            (target / _MANIFEST).write_bytes(dumps(Manifest(origin, after)))
    return origin


def origin_of(module: Module) -> str | None:
    """What it was pulled or installed from, exactly; with a note if it has been changed since a pull."""
    folder = Path(module.root)
    if not (manifest := _read(folder)):
        return module.origin
    changed = any(_hash(folder / name) != known for name, known in manifest.files.items())
    return manifest.origin + (" (changed)" if changed else "")


def _read(folder: Path) -> Manifest | None:
    try:
        manifest = read_stored(folder / _MANIFEST, Manifest, FORMAT_VERSION)
    except UsageError:
        return None
    inside = all((folder / name).resolve().is_relative_to(folder.resolve()) for name in manifest.files)
    return manifest if inside else None


def _last_pull(target: Path, slug: str) -> dict[str, str]:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return {}
    manifest = _read(target)
    if manifest is None or manifest.origin.partition("@")[0] != slug.partition("@")[0]:
        raise UsageError(
            f"{target} exists, and was not pulled from {slug}. Nothing was written. "
            "Choose another folder with -o."
        )
    return manifest.files


def _hash(path: Path) -> str | None:
    if path.is_symlink() or path.is_dir():
        return "not a file"
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None
