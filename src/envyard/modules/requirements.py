"""What a module needs installed, and whether this interpreter has it."""

import re
import sys
from pathlib import Path
from typing import Literal

from envyard.core.errors import UsageError, suggest
from envyard.modules.find import DEFERRED, PACKAGE, Module, canonical, find_named, read_toml

_NAME = re.compile(r"\s*([\w.-]*)\s*(?:\[(.*?)\])?")
_IMPORTS_VERIFIERS = re.compile(rb"^\s*(import|from) verifiers\b", re.MULTILINE)
_VERIFIERS = {"v0": "verifiers<=0.3.1", "v1": "verifiers==0.4.0"}
# These add nothing to the above, and without them modules share a venv.
_PLAIN_FLOOR = re.compile(r"verifiers\s*(>=\s*0\.[12](\.\w+)*)?")


def requirements(module: Module) -> list[str]:
    """Its third-party requirements, with those of the envyard extras and the modules that it builds on.

    envyard and its modules are on no registry, so their names must never be sent to one.
    """
    needed: set[str] = set()
    for member in (module, *siblings(module)):
        for line in _declared(member):
            name, wanted = split_requirement(line)
            if name == "envyard":
                needed.update(*(_of_extra(extra) for extra in re.findall(r"[\w-]+", wanted)))
            elif _sibling(member, name) is None:
                needed.add(line)
        if api := verifiers_api(member):
            # Whatever else it allows: left alone, `verifiers>=0.1` resolves to a release without its API.
            needed = {line for line in needed if not _PLAIN_FLOOR.fullmatch(line)} | {_VERIFIERS[api]}
    return sorted(needed)


def siblings(module: Module) -> list[Module]:
    """The envyard modules that this one depends on, directly or not."""
    found = [module]
    for member in found:
        for other in (_sibling(member, split_requirement(line)[0]) for line in _declared(member)):
            if other and all(other.root != known.root for known in found):
                found.append(other)
    return found[1:]


def split_requirement(line: str) -> tuple[str, str]:
    """A requirement's name, and the extras between its brackets."""
    name, wanted = _NAME.match(line).groups("")  # type: ignore[union-attr]
    return canonical(name), wanted


def verifiers_api(module: Module) -> Literal["v0", "v1"] | None:
    """Which of Verifiers' interfaces the module is written for, if any."""
    entry = Path(module.entry).read_bytes()
    is_listed = any(split_requirement(line)[0] == "verifiers" for line in _declared(module))
    imports = (_IMPORTS_VERIFIERS.search(file.read_bytes()) for file in module.sources())
    if not is_listed and (b"envyard" in entry or not any(imports)):
        return None
    return "v1" if b"__all__" in entry and b"load_environment" not in entry else "v0"


def _declared(module: Module) -> list[str]:
    project = module.project()
    return [*project.get("dependencies", []), *project.get("optional-dependencies", {}).get(DEFERRED, [])]


def _sibling(module: Module, name: str) -> Module | None:
    other = None if name == "envyard" else find_named(name, module.neighbours(), installed=False)
    return other if other and other.root != module.root else None


def _of_extra(extra: str) -> list[str]:
    known = extras()
    if extra not in known:
        raise UsageError(f'envyard has no extra "{extra}". {suggest(extra, known)}')
    return known[extra]


def extras() -> dict[str, list[str]]:
    """The requirements of each of envyard's extras."""
    from importlib import metadata

    try:
        known = metadata.metadata("envyard").get_all("Provides-Extra") or []
    except metadata.PackageNotFoundError:  # a checkout that is only on the path, or a module's own copy
        file = PACKAGE.parents[1] / "pyproject.toml"
        project = read_toml(file.read_text(encoding="utf-8"), file)["project"] if file.is_file() else {}
        return dict(project.get("optional-dependencies", {}))
    lines = [line.partition(";") for line in metadata.requires("envyard") or []]
    return {
        extra: [wanted.strip() for wanted, _, marker in lines if re.search(f"extra == .{extra}.$", marker)]
        for extra in known
    }


def is_met(line: str, extra: str = "") -> bool:
    from importlib import metadata

    from packaging.requirements import InvalidRequirement, Requirement

    try:
        wanted = Requirement(line)
    except InvalidRequirement as error:
        raise UsageError(f'"{line}" is not a valid requirement: {str(error).splitlines()[0]}.') from None
    if wanted.marker and not wanted.marker.evaluate({"extra": extra}):
        return True
    try:
        installed = metadata.distribution(wanted.name)
    except metadata.PackageNotFoundError:
        return False
    if wanted.url or not wanted.specifier.contains(installed.version, prereleases=True):
        return False
    optional = [other for other in installed.requires or [] if "extra ==" in other]
    return all(is_met(other, name) for name in wanted.extras - {extra} for other in optional)


def python_suits(specifier: str) -> bool:
    if floor := re.fullmatch(r">=\s*(\d+)\.(\d+)", specifier):  # the usual case, without importing packaging
        return sys.version_info >= (int(floor[1]), int(floor[2]))
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        return SpecifierSet(specifier).contains(".".join(map(str, sys.version_info[:3])))
    except InvalidSpecifier:
        raise UsageError(f'"{specifier}" is not a valid requires-python.') from None
