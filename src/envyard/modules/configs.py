"""Reading a user's .toml or .json file of settings into a struct."""

import json
import os
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import Struct

from envyard.core.errors import UsageError, refuse_unknown
from envyard.core.files import check_version
from envyard.core.types import T
from envyard.modules.find import read_toml

CONFIG_VERSION = 1


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's keys, less `format_version`, which it need not have."""
    file = Path(path).expanduser()
    if file.suffix.lower() not in (".toml", ".json"):
        raise UsageError(f"{file}: a config's name must end in .toml or .json.")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"{file} cannot be read: {error}.") from None
    try:
        fields = read_toml(text, file) if file.suffix.lower() == ".toml" else json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{file} is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise UsageError(f"{file} must hold one JSON object.")
    check_version(file, fields.pop("format_version", CONFIG_VERSION), CONFIG_VERSION)
    return fields


def convert(fields: dict[str, Any], kind: type[T]) -> T:
    """Like `msgspec.convert`, but an unknown key is an error with a suggestion."""
    _check_keys(fields, kind)
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"A setting is wrong: {str(error).replace('$.', '')}.") from None


def _check_keys(fields: dict[str, Any], kind: Any, table: str = "") -> None:
    known = {field.name: field.type for field in msgspec.structs.fields(kind)}
    refuse_unknown(fields, known, f"There is no key in [{table}] called" if table else "There is no key")
    for key, value in fields.items():
        inner = next(iter(get_args(known[key])), known[key])  # of an array of tables, the table's kind
        if isinstance(inner, type) and issubclass(inner, Struct):
            for each in value if isinstance(value, list) else [value]:
                _check_keys(each if isinstance(each, dict) else {}, inner, key)


def beside(config: str | os.PathLike[str], env: str) -> str:
    """A module or a mix that a config names by its path is looked for next to the config first."""
    path = Path(config).expanduser().parent / env
    is_path = env.endswith((".py", ".toml")) or "/" in env
    return str(path.absolute()) if is_path and path.exists() else env
