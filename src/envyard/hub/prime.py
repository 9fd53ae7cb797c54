"""The official `prime` command, from a venv of its own."""

import os
import subprocess
import sys
from pathlib import Path

from envyard.core.errors import UsageError, one_line
from envyard.modules.venvs import ensure_venv, find_uv, uv_environment

PRIME = "prime==0.18.0"


class PrimeFailed(UsageError):
    """`said` is all that it printed."""

    def __init__(self, command: str, said: str) -> None:
        gist = one_line(" ".join(said.splitlines()[-6:]))
        keyless = any(word in said.lower() for word in ("api key", "unauthorized"))
        advice = " Set PRIME_API_KEY, here or in .env." if keyless else ""
        super().__init__(f"`prime {command}` failed: {gist}{advice}")
        self.said = said


def prime(*arguments: str, cwd: Path) -> str:
    """What it printed. It finds its own key, in PRIME_API_KEY or from `prime login`."""
    python = ensure_venv("prime", [PRIME], sys.executable if sys.version_info < (3, 14) else ">=3.11,<3.14")
    env = uv_environment() | {
        "PATH": f"{Path(find_uv()).parent}{os.pathsep}{os.environ.get('PATH', '')}",  # it builds with uv
        "PRIME_DISABLE_VERSION_CHECK": "1",
        "PYTHONIOENCODING": "utf-8",
        "NO_COLOR": "1",
        "COLUMNS": "1000",
    }
    env.pop("FORCE_COLOR", None)
    done = subprocess.run(
        [Path(python).with_name("prime"), *arguments],
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        raise PrimeFailed(" ".join(arguments[:2]), done.stdout)
    return done.stdout
