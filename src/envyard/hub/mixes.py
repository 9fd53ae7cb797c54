"""A mix file: several modules, with their arguments and weights."""

import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from envyard.core.curriculum import Rule
from envyard.core.errors import UsageError
from envyard.core.mix import checked_weights
from envyard.hub.find import find, read_toml, url_args


class Member(Struct, frozen=True):
    name: str
    args: dict[str, Any] = {}
    weight: float = 1.0
    label: str | None = None
    curriculum: dict[str, Any] = {}


class _File(Struct):
    env: list[Member]
    curriculum: dict[str, Any] = {}


def is_mix(env: object) -> bool:
    return isinstance(env, str | os.PathLike) and os.fspath(env).lower().endswith(".toml")


def read_mix(path: str | os.PathLike[str]) -> dict[str, Member]:
    """The members by label, each with its whole curriculum, and with any path made absolute."""
    file = Path(path).expanduser()
    try:
        fields = read_toml(file.read_text(encoding="utf-8-sig"), file)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"The mix {file} cannot be read: {error}.") from None
    try:
        return _members(fields, file.parent)
    except (UsageError, msgspec.ValidationError) as error:
        raise UsageError(f"{file}: {error}") from None


def _members(fields: dict[str, Any], folder: Path) -> dict[str, Member]:
    tables = fields.get("env")
    _check_keys(fields, _File)
    if not isinstance(tables, list):
        raise UsageError("A mix needs one or more [[env]] tables, in double brackets.")
    for table in tables:
        _check_keys(table, Member)
    mix, members = msgspec.convert(fields, _File), {}
    for member in mix.env:
        is_path = member.name.endswith(".py") or "/" in member.name
        module = find(folder / member.name if is_path and (folder / member.name).exists() else member.name)
        label = base = member.label or module.name
        repeat = 1
        while label in members:
            repeat += 1
            label = f"{base}-{repeat}"
        curriculum = mix.curriculum | member.curriculum
        Rule.read(curriculum)
        name = module.root if module.source in ("path", "local") else member.name
        members[label] = Member(name, member.args | url_args(member.name), member.weight, label, curriculum)
    return {label: members[label] for label in checked_weights({n: m.weight for n, m in members.items()})}


def _check_keys(table: Any, kind: type[Struct]) -> None:
    for key in table.keys() - set(kind.__struct_fields__) if isinstance(table, dict) else ():
        raise UsageError.unknown("key", key, kind.__struct_fields__)
