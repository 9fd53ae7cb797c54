"""A module as bytes, for a node that shares no disk with the run."""

import filecmp
import glob
import io
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from envyard.modules.find import canonical
from envyard.modules.module import CARRIED, MADE_HERE, Module
from envyard.modules.requirements import check_it_can_move, siblings
from envyard.util.errors import UsageError
from envyard.util.plain import map_texts
from envyard.workers.wire import ModuleSpec

MAX_BYTES = 2**29

_LEFT_BEHIND = (".*", "__pycache__", "*.egg-info")  # hidden files may be keys
_IMPORTED = re.compile(r"^\s*(?:from|import)\s+(\w+)", re.MULTILINE)


class ModuleArchive(Struct, frozen=True):
    """A module packed for a node. `spec`'s paths are relative to it, and `moved` files had other paths."""

    spec: ModuleSpec
    zipped: bytes
    moved: dict[str, str]


def wrap(spec: ModuleSpec) -> ModuleArchive:
    """The module, those that it builds on, and the files that its arguments name."""
    check_it_can_move(spec.module)
    files: dict[str, Path] = {}
    module, *_ = [_add_module(each, files) for each in (spec.module, *siblings(spec.module))]
    moved: dict[str, str] = {}

    def add_argument(text: str) -> str:
        path = Path(text)
        with suppress(OSError, ValueError):  # most texts are no paths
            if path.is_absolute() or text.startswith("~") or ".." in path.parts:
                if (file := Path(spec.cwd, os.path.expanduser(text))).is_file():
                    files[moved.setdefault(text, f"moved/{len(moved)}/{path.name}")] = file
            elif path.parts:
                names = [text] if Path(spec.cwd, text).exists() else glob.glob(text, root_dir=spec.cwd)
                for name in names:
                    files.update(_files(Path(spec.cwd, name), f"cwd/{Path(name).as_posix()}"))
        return text

    map_texts(spec.args, add_argument)
    sizes = {file: file.stat().st_size for file in files.values()}
    if sum(sizes.values()) > MAX_BYTES:
        raise UsageError(
            f"{module.name} and its files are over {MAX_BYTES >> 20} MB, too much to send to each node; the "
            f"largest is {max(sizes, key=sizes.__getitem__)}. Put the data in a folder on every node, and "
            "name that by its absolute path."
        )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, file in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (file.stat().st_mode & 0o777) << 16
            archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED, 1)
    return ModuleArchive(replace(spec, module=module), buffer.getvalue(), moved)


def unwrap(archive: ModuleArchive, folder: Path) -> ModuleSpec:
    """The spec for this node, whose files are then in that folder."""
    (folder / "cwd").mkdir(parents=True)
    with zipfile.ZipFile(io.BytesIO(archive.zipped)) as zipped:
        for entry in zipped.infolist():
            os.chmod(zipped.extract(entry, folder), entry.external_attr >> 16)

    def here(text: str) -> str:
        if text not in archive.moved:
            return text
        copy = folder / archive.moved[text]
        is_here = os.path.isabs(text) and os.path.isfile(text) and filecmp.cmp(text, copy, shallow=False)
        return text if is_here else str(copy)

    spec, module = archive.spec, archive.spec.module
    module = replace(module, entry=str(folder / module.entry), root=str(folder / module.root))
    return replace(spec, module=module, args=map_texts(spec.args, here), cwd=str(folder / "cwd"))


def _add_module(module: Module, files: dict[str, Path]) -> Module:
    root = Path(module.root)
    base = root if root.is_dir() else module.top
    keeps_name = base != root or root.is_file() or canonical(base.name) == module.name
    place = Path("modules", base.name if keeps_name else module.name)  # where its siblings look for it
    files.update(_files(base, place.as_posix()))
    if root.is_file():
        for other in _beside(module):
            files.update(_files(other, f"modules/{other.name}"))
    entry = place / Path(module.entry).relative_to(base)
    return replace(module, entry=entry.as_posix(), root=(entry if root.is_file() else place).as_posix())


def _beside(module: Module) -> list[Path]:
    """List what a module with no folder needs: its wheel's other parts, or the neighbours it imports."""
    folder, stem = module.top.parent, module.top.stem
    if module.source == "installed":
        return [*folder.glob(f"{stem}-*.dist-info"), *folder.glob(f"_{stem}{CARRIED}")]
    found = [module.top]
    for path in found:
        for source in [path] if path.is_file() else path.rglob("*.py"):
            for name in _IMPORTED.findall(source.read_text(encoding="utf-8", errors="replace")):
                is_package = (folder / name / "__init__.py").is_file()
                other = folder / (name if is_package else f"{name}.py")
                if other.exists() and other not in found:
                    found.append(other)
    return found[1:]


def _files(path: Path, place: str) -> Iterator[tuple[str, Path]]:
    if path.is_file():
        yield place, path
    for folder, folders, names in os.walk(path, followlinks=True):
        skipped = _LEFT_BEHIND + MADE_HERE * (folder == str(path))
        folders[:] = [name for name in folders if not any(fnmatch(name, each) for each in skipped)]
        for file in (Path(folder, name) for name in names if not name.startswith(".")):
            if file.is_file():
                yield f"{place}/{file.relative_to(path).as_posix()}", file
