"""Keeps keys out of files. Each is written as `<secret:NAME>`, and read back from the variable NAME."""

import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec

from envyard.core.errors import UsageError
from envyard.core.plain import dumps, loads, map_texts
from envyard.core.system import KEY_VAR
from envyard.core.types import Rollout
from envyard.runs.metadata import Metadata

_SECRET_NAME = re.compile(
    r"(api[_-]?key|access_key|secret_key|secret|password|(auth|access|api|hf|hub|github)_token|authorization)$",
    re.IGNORECASE,
)
_SECRET_QUERY = re.compile("key|token|sig")
_MARK = re.compile(r"<secret:(\w+)>")


def _named(settings: Any) -> Iterator[tuple[str, str]]:
    for key, value in settings.items() if isinstance(settings, dict) else ():
        if isinstance(value, str) and _SECRET_NAME.search(str(key)):
            yield re.sub(r"\W", "_", key).upper(), value
        yield from _named(value)


def _could_be_a_key(value: str) -> bool:
    """Placeholders such as "anything" are also words, and hiding them would spoil transcripts."""
    return len(value) >= 16 or (len(value) >= 8 and not value.isalpha() and not value.isdigit())


class Secrets:
    """The key in use, and all else in the environment, the settings or the URL that is named like one."""

    def __init__(self, key_var: str | None = None, settings: Any = None, url: str | None = None) -> None:
        parts = urlsplit(url or "")
        found = [*_named(settings), *_named(dict(os.environ))]
        found += [("URL_KEY", value) for name, value in parse_qsl(parts.query) if _SECRET_QUERY.search(name)]
        found += [("URL_PASSWORD", parts.password or ""), (key_var or "", os.environ.get(key_var or "", ""))]
        names = {value.strip(): name for name, value in found if _could_be_a_key(value.strip())}
        self._marks = [(value, f"<secret:{names[value]}>") for value in sorted(names, key=len, reverse=True)]
        self._in_json = [dumps(value)[1:-1] for value in names]

    @classmethod
    def of(cls, run: Metadata) -> "Secrets":
        arguments = {
            "env": run.env_args,
            "sampling": run.sampling_args,
            "mix": {n: m.args for n, m in run.mix.items()},
        }
        return cls(run.api_key_var or KEY_VAR, arguments, run.base_url)

    def hide(self, text: str) -> str:
        for value, mark in self._marks:
            text = text.replace(value, mark)
        return text

    def dumps(self, value: Any) -> bytes:
        line = dumps(value)
        if any(secret in line for secret in self._in_json):
            return dumps(map_texts(loads(line), self.hide))
        return line

    def without(self, rollout: Rollout) -> Rollout:
        return msgspec.json.decode(self.dumps(rollout), type=Rollout)


def reveal(value: Any) -> Any:
    def lookup(mark: re.Match[str]) -> str:
        if mark[1] not in os.environ:
            raise UsageError(f"The run's settings had a secret, which was not saved. Set {mark[1]} to it.")
        return os.environ[mark[1]]

    return map_texts(value, lambda text: _MARK.sub(lookup, text))
