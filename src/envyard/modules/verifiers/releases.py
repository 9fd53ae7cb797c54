"""Which release of Verifiers a module runs under: that of its own day, or else the next in which it loads."""

import ast
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from envyard.modules.module import Module, split_requirement
from envyard.util.errors import UsageError, one_line
from envyard.util.text import log

ARGUMENT = "verifiers"  # among a module's arguments, the release that the user names
AS_TIED = "as tied"  # in place of a release: the git repository or the path that the module names

# The last release of each line, by era. The interface changed after the last of each era.
_ERAS = (
    ("0.1.5.post0", "0.1.6.post0", "0.1.7.post0"),
    ("0.1.8.post2", "0.1.9.post3"),
    ("0.1.10", "0.1.11", "0.1.12", "0.1.14"),
    ("0.1.15.dev18", "0.2.1", "0.3.1"),
)
_FIRST_ERA, _LATER_ERAS = "<0.1.8.dev0", ">=0.1.8.dev0"
NEWEST = {"v0": _ERAS[-1][-1], "v1": "0.4.0"}

_IMPORTS_VERIFIERS = re.compile(rb"^\s*(import|from) verifiers\b", re.MULTILINE)
# A hook of the wrong era loads well and fails only in play, and a module's bounds are often out of date.
_SIGNS = {
    ">=0.1.11.dev0": r"(completion|messages)\[-?\d\]\.(content|role)\b|vf\.(User|Tool|Assistant)Message\(",
    _LATER_ERAS: r"""@(vf\.)?(stop|cleanup)\b|state(\[|\.get\()["']trajectory["']""",
    _FIRST_ERA: r"""def is_completed\(\s*self,\s*messages|state\[["']responses["']\]""",
}
_ANOTHER_MIGHT_DO = re.compile(
    r"failed to load: (ImportError|ModuleNotFoundError|AttributeError|TypeError)"
    r"|could not be installed: .*(?<![\w/-])verifiers\b|needs verifiers [\d.]+ or later"
)
_NOT_TO_BE_HAD = re.compile(r"could not be installed: .*(`verifiers(\[.*?\])? @|Distribution not found)")


def verifiers_api(module: Module) -> Literal["v0", "v1"] | None:
    """Which of Verifiers' interfaces the module is written for, if any."""
    entry = Path(module.entry).read_bytes()
    imports = (_IMPORTS_VERIFIERS.search(file.read_bytes()) for file in module.sources())
    if not _lines([module]) and (b"envyard" in entry or not any(imports)):
        return None
    return "v1" if b"__all__" in entry and b"load_environment" not in entry else "v0"


def tie_of(members: Sequence[Module]) -> str | None:
    """Find the repository or path from which these modules take verifiers, if not the registry."""
    urls = [line.partition("@")[2].strip() for line in _lines(members) if "@" in line]
    tables = [table for member in members if (table := member.uv_sources().get("verifiers"))]
    places = (
        "@".join(map(str, table.values())) if isinstance(table, dict) else str(table) for table in tables
    )
    return next((re.sub(r"(?<=://)[^/]*@", "", place) for place in (*urls, *places)), None)


def releases(members: Sequence[Module], first: str | None = None) -> list[str]:
    """The releases to try for a module and those that it builds on, in order. Empty if it needs none."""
    apis = set(filter(None, map(verifiers_api, members)))
    if not apis:
        return []
    from packaging.specifiers import SpecifierSet
    from packaging.version import Version

    bounds = _bounds(members)
    if "v1" in apis:
        if not bounds.contains(NEWEST["v1"]):
            raise UsageError(
                f"{members[0].name} asks for verifiers{bounds}, and envyard plays tasksets under "
                f"""{NEWEST["v1"]} alone. To try that: -a '{{"{ARGUMENT}": "{NEWEST["v1"]}"}}'."""
            )
        return ([AS_TIED] if tie_of(members) else []) + [NEWEST["v1"]]
    named = [each.version.removesuffix(".*") for each in bounds if each.operator != "!="]
    allowed = list(bounds.filter(chain(*_ERAS), prereleases=True))
    allowed = allowed or list(bounds.filter(named, prereleases=True))
    if not allowed or Version(allowed[0]) > Version(NEWEST["v0"]):
        raise UsageError(
            f"{members[0].name} asks for verifiers{bounds}, but only releases up to {NEWEST['v0']} have "
            f"""load_environment. Name one: -a '{{"{ARGUMENT}": "{NEWEST["v0"]}"}}'."""
        )
    for era in _bounds_in_code([file.read_bytes() for member in members for file in member.code()]):
        allowed = list(SpecifierSet(era).filter(allowed, prereleases=True)) or allowed
    if bounds.contains("0.1.1"):  # no floor, or one that says nothing of its day
        allowed.reverse()
    order = [allowed[0], *(each for each in allowed if any(each == era[-1] for era in _ERAS))]
    order = [first, *order] if first and bounds.contains(first, prereleases=True) else order
    return ([AS_TIED] if tie_of(members) else []) + list(dict.fromkeys(order))


def _bounds_in_code(sources: list[bytes]) -> Iterator[str]:
    """Bounds that the code itself shows. Up to 0.1.7, `env_response` gave a pair."""
    yield from (
        era for era, sign in _SIGNS.items() if any(re.search(sign.encode(), code) for code in sources)
    )
    for code in (code for code in sources if b"def env_response" in code):
        with suppress(SyntaxError, ValueError):
            hooks = (
                node for node in ast.walk(ast.parse(code)) if getattr(node, "name", "") == "env_response"
            )
            given = [node.value for hook in hooks for node in ast.walk(hook) if isinstance(node, ast.Return)]
            if any(isinstance(value, ast.Tuple) for value in given):
                yield _FIRST_ERA
            elif any(isinstance(value, ast.List | ast.ListComp) for value in given):
                yield _LATER_ERAS


def attempts(
    members: Sequence[Module], named: Any = None, first: str | None = None
) -> Iterator[AbstractContextManager[Module]]:
    """The module under each release in turn. Leave the loop at the first whose `with` block does not fail."""
    module = members[0]
    if named is not None and not re.fullmatch(r"\d+(\.\d+)+(\.(post|dev)\d+)?", str(named)):
        raise UsageError(f'The argument "{ARGUMENT}" names a release, such as "0.1.8", but is {named!r}.')
    choices = [str(named)] if named else releases(members, first) or [None]  # type: ignore[list-item]
    failures: dict[str, str] = {}

    @contextmanager
    def attempt(release: str) -> Iterator[Module]:
        try:
            yield replace(module, verifiers=release)
        except UsageError as error:
            if len(choices) == 1:
                raise
            if release == AS_TIED and _NOT_TO_BE_HAD.search(str(error)):
                log.warning(
                    "%s takes verifiers from %s, which cannot be had. A release stands in for it.",
                    module.name,
                    tie_of(members),
                )
                return
            failures[release] = str(error)
            if release == AS_TIED or not _ANOTHER_MIGHT_DO.search(str(error)):
                raise
            if release == choices[-1]:
                (likeliest, why), *_ = failures.items()
                raise UsageError(
                    f"{why} That was under verifiers {likeliest}; tried: {', '.join(failures)}."
                ) from None
            log.info("Not under verifiers %s: %s", release, one_line(error, 200))

    return map(attempt, choices)


def _lines(members: Sequence[Module]) -> list[str]:
    return [line for each in members for line in each.declared() if split_requirement(line)[0] == "verifiers"]


def _bounds(members: Sequence[Module]) -> Any:
    from packaging.requirements import InvalidRequirement, Requirement
    from packaging.specifiers import SpecifierSet

    try:
        return SpecifierSet(",".join(str(Requirement(line).specifier) for line in _lines(members)))
    except InvalidRequirement as error:
        raise UsageError(
            f"{members[0].name} has a requirement that is not valid: {one_line(error)}"
        ) from None


def is_allowed(members: Sequence[Module], release: str) -> bool:
    """Whether the modules' own requirements admit this release from the registry."""
    return not tie_of(members) and _bounds(members).contains(release, prereleases=True)


def version() -> tuple[int, ...]:
    """Get the version of the imported verifiers, such as (0, 3, 1). It is empty if there is none."""
    parts = getattr(sys.modules.get("verifiers"), "__version__", "").split(".")[:3]
    return tuple(int(part) for part in parts if part.isdigit())
