"""One text in a trainer's dataset row, from which any process can play the row's task."""

from typing import Any

import msgspec
from msgspec import Struct

from envyard.core.errors import UsageError
from envyard.core.files import check_version
from envyard.core.plain import dumps, loads
from envyard.core.types import Task
from envyard.rollout.settings import EnvSpec
from envyard.workers.host import pack, unpack

FORMAT_VERSION = 1


def portable(spec: EnvSpec) -> EnvSpec:
    """The spec as a ticket holds it, with no secret in it."""
    fields = spec.stored() | {"ray": None}
    if spec.module and spec.module.source in ("installed", "bundled"):
        fields["env_path"] = None  # wherever the trainer's own envyard finds it
    return msgspec.json.decode(spec.secrets().dumps(fields), type=EnvSpec)


class Ticket(Struct, frozen=True):
    origin: EnvSpec
    task: Task

    def write(self) -> str:
        """JSON text, since Arrow would pad each task's `info` with the keys of the others'."""
        task: Any = self.task
        if repr(msgspec.convert(loads(dumps(task)), Task)) != repr(task):
            task = pack(task).hex()  # JSON would change it: integer keys, tuples, NaN
        origin = {name: value for name, value in self.origin.stored().items() if name != "ray"}
        return dumps({"format_version": FORMAT_VERSION, "origin": origin, "task": task}).decode()

    @classmethod
    def read(cls, text: Any) -> "Ticket":
        try:
            fields = loads(text)
            version, task = fields["format_version"], fields["task"]
            if version == FORMAT_VERSION:
                packed = isinstance(task, str)
                task = unpack(bytes.fromhex(task), Task) if packed else msgspec.convert(task, Task)
                ticket = cls(msgspec.convert(fields["origin"], EnvSpec), task)
        except (ValueError, TypeError, KeyError, EOFError):
            why = f"This row was not made by `envyard dataset`: its ticket is {text!r:.100}."
            raise UsageError(why) from None
        check_version("The dataset", version, FORMAT_VERSION)
        return ticket
