"""What the benchmarks share: venvs for the peers, and Markdown tables."""

import os
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path

from envyard.modules.venvs import ensure_venv


def peer_bin(*requirements: str) -> Path:
    """The bin folder of a cached venv with these packages."""
    return Path(ensure_venv(requirements[0], list(requirements))).parent


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) + "\n"


def machine() -> str:
    system = f"{platform.system()} {platform.machine()}"
    return f"{os.cpu_count()} cores, {system}, Python {platform.python_version()}"
