"""The flags that several commands have, each with its one letter."""

import json
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from envyard.core.errors import UsageError

EnvArgs = Annotated[str | None, Parameter(alias="-a")]
BaseUrl = Annotated[str | None, Parameter(alias="-b")]
Model = Annotated[str | None, Parameter(alias="-m")]
Tasks = Annotated[int | None, Parameter(alias="-n")]
File = Annotated[Path, Parameter(alias="-o")]
Folder = Annotated[Path | None, Parameter(alias="-o")]
Rollouts = Annotated[int | None, Parameter(alias="-r")]
Tokens = Annotated[int | None, Parameter(alias="-t")]


def given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def json_object(text: str | None, flag: str = "-a") -> dict[str, Any] | None:
    if text is None:
        return None
    example = """'{"name": "value"}'"""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{flag} is not valid JSON: {error}. Write it as {flag} {example}.") from None
    if not isinstance(value, dict):
        raise UsageError(f"{flag} must be a JSON object, such as {example}, but is {text:.100}.")
    return value
