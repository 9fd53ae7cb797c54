"""From what a user calls an environment to the module's files, without running any of them."""

import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from msgspec import Struct

from envyard.core.errors import UsageError

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the modules inside the package; a checkout has them beside src/.
BUNDLED = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parents[1] / "environments"

put_on_path: set[str] = set()  # by loading modules, which does not make those installed

_INLINE_METADATA = re.compile(r"^# /// script\n((?:#.*\n)*?)# ///$", re.MULTILINE)


class Module(Struct, frozen=True):
    """`entry` is the file that defines `load_environment`; `root` is the module's folder, or that file."""

    name: str
    entry: str
    root: str
    source: str  # "local", "installed", "bundled" or "path"

    def project(self) -> dict[str, Any]:
        """The `[project]` table of its pyproject.toml, or a single file's inline script metadata."""
        root = Path(self.root)
        file = root / "pyproject.toml" if root.is_dir() else root
        if self.source == "installed" or not file.is_file():
            return {}
        text = file.read_text(encoding="utf-8-sig", errors="replace")
        if root.is_dir():
            return dict(read_toml(text, file).get("project", {}))
        block = _INLINE_METADATA.search(text)
        return read_toml(re.sub(r"(?m)^# ?", "", block[1]), file) if block else {}

    def version(self) -> str | None:
        if self.source != "installed":
            return self.project().get("version")
        from importlib import metadata

        return next((found.version for found in metadata.distributions(name=self.name)), None)


def read_toml(text: str, file: Path) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{file} is not valid TOML: {error}.") from None


def find(env: str | os.PathLike[str], beside: Sequence[Path] = ()) -> Module:
    """The module with this name, folder or file. `beside` are folders of modules to look in first."""
    text, path = os.fspath(env), Path(env).expanduser()
    is_name = re.fullmatch(r"[\w-]+", text) is not None
    module = (find_named(text, beside) if is_name else None) or _at(path, "path")
    if module:
        return module
    if path.is_dir():
        stem = path.resolve().name.replace("-", "_")
        raise UsageError(f"{text} holds no module: expected {stem}.py or {stem}/__init__.py in it.")
    if not is_name:
        raise UsageError(f'"{text}" is not a module\'s name, a folder or a .py file that exists.')
    raise UsageError.unknown("module", text, (module.name for module in available()))


def find_named(name: str, beside: Sequence[Path] = (), *, installed: bool = True) -> Module | None:
    for folder in (*beside, Path("environments")):
        if module := _named_in(folder, name, "local"):
            return module
    return (_installed(name) if installed else None) or _named_in(BUNDLED, name, "bundled")


def available() -> list[Module]:
    """Every module that a name would find."""
    from importlib import metadata

    users = (d for d in metadata.distributions() if any(re.match(r"envyard\b", r) for r in d.requires or ()))
    installed = filter(None, (_installed(user.name) for user in users))
    ranked = [*_all_in(Path("environments"), "local"), *installed, *_all_in(BUNDLED, "bundled")]
    return sorted({module.name: module for module in reversed(ranked)}.values(), key=lambda m: m.name)


def _canonical(name: str) -> str:
    return name.lower().replace("_", "-")


def _children(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.name[0] not in "._") if folder.is_dir() else []


def _all_in(folder: Path, source: str) -> Iterator[Module]:
    return filter(None, (_at(path, source) for path in _children(folder) if path.is_dir() or _is_entry(path)))


def _named_in(folder: Path, name: str, source: str) -> Module | None:
    paths = (p for p in _children(folder) if _canonical(p.name.removesuffix(".py")) == _canonical(name))
    return next(filter(None, (_at(path, source) for path in paths)), None)


def _at(path: Path, source: str) -> Module | None:
    path = path.resolve()
    if source == "path" and path.parent == Path("environments").resolve():
        source = "local"
    if path.is_file():
        return Module(_canonical(path.stem), str(path), str(path), source) if path.suffix == ".py" else None
    stem = path.name.replace("-", "_")
    usual = (f"{stem}.py", f"{stem}/__init__.py", f"src/{stem}/__init__.py", f"src/{stem}.py", "__init__.py")
    entries = [path / name for name in usual if (path / name).is_file()][:1]
    if not entries and (path / "pyproject.toml").is_file():  # a folder named otherwise than its package
        shapes = ("*.py", "*/__init__.py", "src/*/__init__.py")
        entries = [file for shape in shapes for file in path.glob(shape) if _is_entry(file)]
    return Module(_canonical(path.name), str(entries[0]), str(path), source) if len(entries) == 1 else None


def _is_entry(file: Path) -> bool:
    return (
        file.suffix == ".py"
        and not file.name.startswith("test_")
        and b"load_environment" in file.read_bytes()
    )


def _installed(name: str) -> Module | None:
    importable = name.replace("-", "_").replace(".", "_")
    try:
        spec = importlib.util.find_spec(importable)
    except ValueError:
        return None
    if spec and spec.origin and any(spec.origin.startswith(os.path.join(f, importable)) for f in put_on_path):
        spec = PathFinder.find_spec(importable, [entry for entry in sys.path if entry not in put_on_path])
    if spec is None or not spec.origin or not _is_entry(Path(spec.origin)):
        return None
    return Module(_canonical(name), spec.origin, spec.origin, "installed")
