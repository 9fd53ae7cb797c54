"""What the commands share."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from envyard.core.errors import UsageError
from envyard.core.plain import mend, plain

_IN_VENV = "import sys; sys.path += {path!r}; from envyard.cli import main; main()"


def json_object(text: str | None, flag: str) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"""{flag} is not valid JSON: {error}. Write it as {flag} '{{"name": "value"}}'."""
        ) from None
    if not isinstance(value, dict):
        raise UsageError(
            f"""{flag} must be a JSON object, such as '{{"name": "value"}}', but is {text:.100}."""
        )
    return value


def ascii_json(value: Any) -> str:
    """Strict JSON that survives any locale."""
    return json.dumps(mend(plain(value)))


@contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """Send whatever an environment or a library prints, even from C, to standard error."""
    sys.stdout.flush()
    real = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(real, 1)
        os.close(real)


def restart_in(python: str) -> NoReturn:
    """Run this command again in a module's venv. The venv's packages come first, and ours fill the gaps."""
    ours = [entry for entry in sys.path if "-packages" in entry]
    os.execv(python, [python, "-P", "-c", _IN_VENV.format(path=ours), *sys.argv[1:]])
