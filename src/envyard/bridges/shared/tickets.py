"""One text in a trainer's dataset row, from which any process can play the row's task."""

import os
from typing import Any

import msgspec
from msgspec import Struct

from envyard.core.description import Member
from envyard.core.errors import UsageError
from envyard.core.files import check_version
from envyard.core.plain import dumps, loads
from envyard.core.types import Task
from envyard.evaluation.settings import find_again
from envyard.modules.find import Module
from envyard.runs.metadata import Metadata
from envyard.runs.secrets import Secrets
from envyard.workers.host import pack, unpack

FORMAT_VERSION = 1


class Origin(Struct, frozen=True):
    """The fields of `Metadata` that open an environment. Secrets among them are read from variables."""

    env_id: str
    env_args: dict[str, Any]
    mix: dict[str, Member]
    env_path: str | None
    cwd: str
    step_timeout: float
    memory_limit: int
    workers: int | None

    @classmethod
    def of(cls, run: Metadata) -> "Origin":
        fields = {name: getattr(run, name) for name in cls.__struct_fields__}
        if run.version_info.get("env_source") in ("installed", "bundled"):
            fields["env_path"] = None  # wherever the trainer's own envyard finds it
        return msgspec.json.decode(Secrets.of(run).dumps(fields), type=cls)

    def settings(self) -> tuple[Metadata, Module | None]:
        # No split is named, so none is loaded: a task holds all that its episode needs.
        run = Metadata(model="oracle", split="", **msgspec.structs.asdict(self))
        try:
            return run, find_again(run, None)
        except UsageError as error:
            if self.env_path and not os.path.exists(self.env_path):
                error.args = (f"The dataset's module, {self.env_path}, is not on this machine. {error}",)
            raise


class Ticket(Struct, frozen=True):
    origin: Origin
    task: Task

    def write(self) -> str:
        """JSON text, since Arrow would pad each task's `info` with the keys of the others'."""
        task: Any = self.task
        if repr(msgspec.convert(loads(dumps(task)), Task)) != repr(task):
            task = pack(task).hex()  # JSON would change it: integer keys, tuples, NaN
        return dumps({"format_version": FORMAT_VERSION, "origin": self.origin, "task": task}).decode()

    @classmethod
    def read(cls, text: Any) -> "Ticket":
        try:
            fields = loads(text)
            version, task = fields["format_version"], fields["task"]
            if version == FORMAT_VERSION:
                packed = isinstance(task, str)
                task = unpack(bytes.fromhex(task), Task) if packed else msgspec.convert(task, Task)
                ticket = cls(msgspec.convert(fields["origin"], Origin), task)
        except (ValueError, TypeError, KeyError, EOFError):
            why = f"This row was not made by `envyard dataset`: its ticket is {text!r:.100}."
            raise UsageError(why) from None
        check_version("The dataset", version, FORMAT_VERSION)
        return ticket
