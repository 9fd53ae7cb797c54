"""What a module needs installed, and whether this interpreter has it."""

import re
import sys
from contextlib import suppress
from pathlib import Path

from envyard.modules.find import find_named, is_entry
from envyard.modules.module import PACKAGE, Module, read_toml, split_requirement
from envyard.modules.verifiers.releases import AS_TIED, is_allowed, releases
from envyard.util.errors import UsageError, suggest
from envyard.util.files import cache_dir

# With any of these under [tool.uv], a name may mean something other than the registry's package.
_RESOLVING = {
    *("index", "index-url", "extra-index-url", "find-links", "no-index", "pip"),
    *("override-dependencies", "constraint-dependencies"),
}


def requirements(module: Module) -> list[str]:
    """What it needs from the registry, with the envyard extras and the modules that it builds on.

    envyard and its modules are on no registry, so their names must never be sent to one. Nor must a name
    that its author tied elsewhere: that is left out here, and comes through `own_projects`.
    """
    members = [module, *siblings(module)]
    release, needed, its_extras = release_of(module), set[str](), set[str]()
    for member in members:
        for line in member.declared():
            name, wanted = split_requirement(line)
            if name == "envyard":
                needed.update(*(_of_extra(extra) for extra in re.findall(r"[\w-]+", wanted)))
            elif name == "verifiers" and release != AS_TIED:
                its_extras.update(re.findall(r"[\w-]+", wanted))
            elif name not in member.uv_sources() and _sibling(member, name) is None:
                needed.add(line)
    if release not in (None, AS_TIED):
        needed.add(f"verifiers[{','.join(sorted(its_extras))}]=={release}".replace("[]", ""))
    return sorted(needed)


def release_of(module: Module) -> str | None:
    """The release of Verifiers that was chosen for it, or else the first choice."""
    return module.verifiers or next(iter(releases([module, *siblings(module)])), None)


def own_projects(module: Module) -> list[Path]:
    """The files that uv must read itself, because they say where requirements come from."""

    def says_where(member: Module) -> bool:
        tied = (name for name in member.uv_sources() if name != "envyard" and not _sibling(member, name))
        has_settings = _RESOLVING & member.uv_settings().keys() or Path(member.root, "uv.toml").is_file()
        return bool(any(tied) or has_settings or "dependencies" in member.project().get("dynamic", ()))

    return [file for each in (module, *siblings(module)) if (file := each.project_file) and says_where(each)]


def check_it_can_move(module: Module) -> None:
    """A copy leaves its uv workspace behind, and would seek in the registry what that ties elsewhere."""
    for each in (module, *siblings(module)):
        own = {split_requirement(name)[0] for name in each.uv_settings().get("sources", {})}
        for name in each.uv_sources().keys() - own - {"envyard", "verifiers"}:
            if not _sibling(each, name):
                raise UsageError(
                    f'{each.name} cannot be copied: only its uv workspace says where "{name}" comes from. '
                    "Say so in its own pyproject.toml too."
                )


def overrides(module: Module) -> list[str]:
    """What takes the place of a requirement, whoever states it: nothing, for envyard and its modules."""
    members = [module, *siblings(module)]
    names = {split_requirement(line)[0]: each for each in members for line in each.declared()}
    lines = [f"{name}; sys_platform == 'none'" for name, each in names.items() if _sibling(each, name)]
    if (release := release_of(module)) and release != AS_TIED and not is_allowed(members, release):
        lines += [line for line in requirements(module) if split_requirement(line)[0] == "verifiers"]
    return lines


def siblings(module: Module) -> list[Module]:
    """The envyard modules that this one depends on, directly or not."""
    found = [module]
    for member in found:
        for other in (_sibling(member, split_requirement(line)[0]) for line in member.declared()):
            if other and all(other.root != known.root for known in found):
                found.append(other)
    return found[1:]


def _sibling(module: Module, name: str) -> Module | None:
    is_ours = name not in ("envyard", "verifiers")
    other = find_named(name, module.neighbours(), installed=False) if is_ours else None
    if other is None or other.root == module.root:
        return None
    if (source := module.uv_sources().get(name)) is None:
        return other
    # A library, or a repository, that only shares a module's name is uv's to install.
    is_on_disk = isinstance(source, dict) and source.keys() & {"path", "workspace"}
    return other if is_on_disk and any(map(is_entry, other.sources())) else None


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


def undeclared(imported: list[str], declared: list[str]) -> list[str]:
    """List the imports that this interpreter lacks, or has but not through `declared`."""
    from importlib import metadata, util

    brought = list(declared)
    for name in brought:
        with suppress(metadata.PackageNotFoundError):
            names = (
                split_requirement(line)[0]
                for line in metadata.requires(name) or ()
                if "extra ==" not in line or sys.prefix.startswith(str(cache_dir()))
            )
            brought += [each for each in dict.fromkeys(names) if each not in brought]
    owners = metadata.packages_distributions() if imported else {}

    def lacking(name: str) -> str | None:
        if name not in owners:
            return None if util.find_spec(name) else name
        return (
            None if any(split_requirement(each)[0] in brought for each in owners[name]) else owners[name][0]
        )

    return list(filter(None, map(lacking, imported)))


def python_suits(specifier: str) -> bool:
    if floor := re.fullmatch(r">=\s*(\d+)\.(\d+)", specifier):  # the usual case, without importing packaging
        return sys.version_info >= (int(floor[1]), int(floor[2]))
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        return SpecifierSet(specifier).contains(".".join(map(str, sys.version_info[:3])))
    except InvalidSpecifier:
        raise UsageError(f'"{specifier}" is not a valid requires-python.') from None
