"""What `envyard install` has installed: a folder for each module, with a record of where it came from."""

import os
from pathlib import Path

import msgspec
from msgspec import Struct

from envyard.core.errors import UsageError

FORMAT_VERSION = 1
RECORD = "record.json"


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
    if not file.is_file():
        return None
    try:
        record = msgspec.json.decode(file.read_bytes(), type=Record)
    except (OSError, msgspec.DecodeError) as error:
        raise UsageError(f"{file} cannot be read: {error}. Run `envyard uninstall {name}`.") from None
    if record.format_version > FORMAT_VERSION:
        raise UsageError(f"{name} was installed by a newer envyard. Upgrade this one, or install it again.")
    return record
