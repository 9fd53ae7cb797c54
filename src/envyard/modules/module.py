"""A module's files, and what its metadata declares."""

import re
from pathlib import Path
from typing import Any

from msgspec import Struct

from envyard.util.errors import UsageError

PACKAGE = Path(__file__).resolve().parents[1]
MADE_HERE = ("outputs", "dist", "build", "venv")  # at the top of a module's folder, and no part of it
CARRIED = "_carried"  # in a pushed module: the folder with envyard and the modules that it builds on
DEFERRED = "envyard-worker"  # and the extra with those of its requirements that only its own venv gets

_REQUIREMENT = re.compile(r"\s*([\w.-]*)\s*(?:\[(.*?)\])?")
_INLINE_METADATA = re.compile(r"^# /// script\n((?:#.*\n)*?)# ///$", re.MULTILINE)


class Module(Struct, frozen=True):
    """`entry` is the file that defines `load_environment`; `root` is the module's folder, or that file."""

    name: str
    entry: str
    root: str
    source: str  # "local", "installed", "bundled" or "path"
    origin: str | None = None  # what `envyard install` took it from
    verifiers: str | None = None  # the release that was chosen for it

    @property
    def top(self) -> Path:
        """What Python imports: the package's folder, or the one file."""
        entry = Path(self.entry)
        return entry.parent if entry.name == "__init__.py" else entry

    @property
    def project_file(self) -> Path | None:
        """Find the pyproject.toml, or the one file that may have inline metadata. A wheel has neither."""
        root = Path(self.root)
        file = root / "pyproject.toml" if root.is_dir() else root
        return file if file.is_file() and (self.source != "installed" or self.origin) else None

    def _tables(self) -> dict[str, Any]:
        if (file := self.project_file) is None:
            return {"project": from_wheel(self.name, self.top.parent)}
        text = file.read_text(encoding="utf-8-sig", errors="replace")
        if file.suffix == ".toml":
            return read_toml(text, file)
        inline = inline_metadata(text, file)
        return {"project": inline, "tool": inline.get("tool", {})}

    def project(self) -> dict[str, Any]:
        """The `[project]` table of its pyproject.toml, its wheel's metadata, or inline script metadata."""
        return dict(self._tables().get("project", {}))

    def declared(self) -> list[str]:
        project = self.project()
        return [*project.get("dependencies", []), *project.get("optional-dependencies", {}).get(DEFERRED, [])]

    def uv_settings(self) -> dict[str, Any]:
        return dict(self._tables().get("tool", {}).get("uv", {}))

    def uv_sources(self) -> dict[str, Any]:
        """Read uv's sources for the module's requirements, from its own table or its workspace's."""
        above = (file for folder in Path(self.root).parents if (file := folder / "pyproject.toml").is_file())
        roots = (file for file in above if b"uv.workspace" in file.read_bytes())
        tables = [
            read_toml(file.read_text("utf-8-sig"), file).get("tool", {}).get("uv", {}) for file in roots
        ]
        names = {split_requirement(line)[0] for line in self.declared()}
        pairs = (
            pair for table in (*tables[:1], self.uv_settings()) for pair in table.get("sources", {}).items()
        )
        return {name: source for key, source in pairs if (name := split_requirement(key)[0]) in names}

    def version(self) -> str | None:
        return self.project().get("version")

    def neighbours(self) -> list[Path]:
        """The folders in which the modules that it builds on are looked for first."""
        carried = [Path(self.root, CARRIED), self.top.with_name(f"_{self.top.stem}{CARRIED}")]
        in_site_packages = self.source == "installed" and not self.origin
        beside = [] if in_site_packages else [Path(self.root).parent]
        return [folder / "environments" for folder in carried] + beside

    def code(self) -> list[Path]:
        """List the module's sources, with the neighbouring files that a single file may import."""
        beside = self.top.parent.glob("[!.]*.py") if self.top.is_file() and self.root != self.entry else ()
        return sorted({*self.sources(), *(file for file in beside if not file.name.startswith("test_"))})

    def sources(self) -> list[Path]:
        if self.top.is_file():
            return [self.top]
        files = self.top.rglob("*.py")
        return sorted(file for file in files if "/." not in f"/{file.relative_to(self.top).as_posix()}")


def from_wheel(name: str, folder: Path) -> dict[str, Any]:
    from importlib import metadata

    found = next(iter(metadata.distributions(name=name, path=[str(folder)])), None)
    if found is None:
        return {}
    # An extra's requirements stay out through their marker, except those that were deferred to a venv.
    deferred = re.compile(rf"(;| and)\s*extra == .{DEFERRED}.$")
    lines = [deferred.sub("", line) for line in found.requires or []]
    fields = {
        "name": found.name,
        "version": found.version,
        "description": found.metadata.get_all("Summary", [None])[0],
        "requires-python": found.metadata.get_all("Requires-Python", [None])[0],
        "dependencies": [line for line in lines if "extra ==" not in line],
    }
    return {key: value for key, value in fields.items() if value}


def inline_metadata(script: str, file: Path) -> dict[str, Any]:
    block = _INLINE_METADATA.search(script)
    return read_toml(re.sub(r"(?m)^# ?", "", block[1]), file) if block else {}


def split_requirement(line: str) -> tuple[str, str]:
    """A requirement's name as registries spell it, and the extras between its brackets."""
    name, wanted = _REQUIREMENT.match(line).groups("")  # type: ignore[union-attr]
    return re.sub(r"[-_.]+", "-", name.lower()), wanted


def read_toml(text: str, file: Path) -> dict[str, Any]:
    import tomllib

    try:
        if re.search(r"""(?:\.[ \t]*[\w"'-]++[ \t]*){200}""", text):  # which takes tomllib quadratic memory
            raise ValueError("a key is nested too deeply")
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not valid TOML: {error}.") from None
