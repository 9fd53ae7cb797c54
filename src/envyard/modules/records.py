"""What `envyard install` has installed: a folder for each module, with a record of where it came from."""

import os
from pathlib import Path

from msgspec import Struct

from envyard.core.errors import UsageError
from envyard.core.files import read_stored

FORMAT_VERSION = 1
RECORD = "record.json"
EDITABLE = "(editable)"  # follows the path in the origin of a module that was left in its own folder


class Record(Struct, frozen=True):
    """`origin` names the exact version or commit. `root` is relative to the record, unless it is editable."""

    origin: str
    root: str
    format_version: int = FORMAT_VERSION


def modules_dir() -> Path:
    default = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "envyard"
    return Path(os.environ.get("ENVYARD_HOME") or default).absolute() / "modules"


def recorded_names() -> list[str]:
    return sorted(path.parent.name for path in modules_dir().glob(f"[!.]*/{RECORD}"))


def read_record(name: str) -> Record | None:
    file = modules_dir() / name / RECORD
    try:
        return read_stored(file, Record, FORMAT_VERSION) if file.is_file() else None
    except UsageError as error:
        raise UsageError(f"{error} To remove the module: envyard uninstall {name}") from None
