"""What a module needs installed, and whether this interpreter has it."""

import re
import sys
from pathlib import Path

from envyard.core.errors import UsageError, suggest
from envyard.hub.find import Module, find_named

_NAME = re.compile(r"\s*([\w.-]*)\s*(?:\[(.*?)\])?")


def requirements(module: Module, seen: frozenset[str] = frozenset()) -> list[str]:
    """Its third-party requirements, with those of the envyard extras and the modules that it builds on.

    envyard and its modules are on no registry, so their names must never be sent to one.
    """
    needed: set[str] = set()
    for line in module.project().get("dependencies", []):
        name, extras = _NAME.match(line).groups("")  # type: ignore[union-attr]
        if name.lower() == "envyard":
            needed.update(*(_of_extra(extra) for extra in re.findall(r"[\w-]+", extras)))
            continue
        other = find_named(name, [Path(module.root).parent], installed=False)
        if other is None or other.root == module.root:
            needed.add(line)
        elif other.root not in seen:
            needed.update(requirements(other, seen | {module.root}))
    return sorted(needed)


def _of_extra(extra: str) -> list[str]:
    from importlib import metadata

    known = metadata.metadata("envyard").get_all("Provides-Extra") or []
    if extra not in known:
        raise UsageError(f'envyard has no extra "{extra}". {suggest(extra, known)}')
    lines = (line.partition(";") for line in metadata.requires("envyard") or [])
    return [wanted.strip() for wanted, _, marker in lines if re.search(f"extra == .{extra}.$", marker)]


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
