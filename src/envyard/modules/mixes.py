"""A mix file: several modules, with their arguments and weights."""

import os
from typing import Any

from msgspec import Struct

from envyard.core.description import Member
from envyard.core.errors import UsageError, refuse_unknown
from envyard.core.plain import unused
from envyard.kinds.curriculum import Rule
from envyard.kinds.mix import checked_weights
from envyard.modules.configs import beside, convert, read_config
from envyard.modules.find import find, url_args


class _File(Struct):
    env: list[Member]
    curriculum: dict[str, Any] = {}


def is_mix(env: object) -> bool:
    return isinstance(env, str | os.PathLike) and os.fspath(env).lower().endswith(".toml")


def read_mix(path: str | os.PathLike[str]) -> dict[str, Member]:
    """The members by label, each with its whole curriculum, and with any path made absolute."""
    fields = read_config(path)
    try:
        refuse_unknown(fields, _File.__struct_fields__, "There is no key")
        if not isinstance(fields.get("env"), list):
            raise UsageError("A mix needs one or more [[env]] tables, in double brackets.")
        return _members(convert(fields, _File), path)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _members(mix: _File, path: str | os.PathLike[str]) -> dict[str, Member]:
    members: dict[str, Member] = {}
    for member in mix.env:
        module = find(beside(path, member.name))
        label, curriculum = unused(member.label or module.name, members), mix.curriculum | member.curriculum
        Rule.read(curriculum)
        name = module.root if module.source in ("path", "local") else member.name
        members[label] = Member(name, member.args | url_args(member.name), member.weight, label, curriculum)
    return {label: members[label] for label in checked_weights({n: m.weight for n, m in members.items()})}
