"""Which published modules are tried, and how they are kept from reaching outside."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from envyard.modules.find import at

# Folders side by side, each a checkout. Of two modules with one name, the first is taken.
COLLECTIONS = {
    "prime-environments": "ig-Lynx/prime-environments at a3a9b23",
    "med-lm-envs": "MedARC-AI/med-lm-envs at 6568528",
    "verifiers": "PrimeIntellect-ai/verifiers at a60a606",
    "vf-v0.1.5": "PrimeIntellect-ai/verifiers at v0.1.5",
    "vf-v0.1.14": "PrimeIntellect-ai/verifiers at v0.1.14",
}
MOST_LINES = 1000
_REACHES_OUT = re.compile(
    r"Judge|OpenAI\(|litellm|anthropic|[sS]andbox|docker|modal\b|PythonEnv|dspy|subprocess|os\.system"
    r"|requests\.|httpx|urllib|aiohttp|git.{1,6}clone|urlopen|nltk|TextArena|wget|https://mcp\."
    r"|hf_hub_download|snapshot_download|from_pretrained|[Ww]eb.?[Ss]earch|OpenEnv|NeMoGym|Harbor|Browser"
)
_FROM_ELSEWHERE = re.compile(r"git\+https|git = \"(?!.*(med-lm-envs|/verifiers))|\[transformers\]")


class Published(NamedTuple):
    name: str
    folder: Path


def chosen(root: Path) -> Iterator[Published]:
    """Every module short enough to read whose code names no outside service, download or other program."""
    seen = set()
    for folder in (f for name in COLLECTIONS for f in sorted((root / name / "environments").iterdir())):
        if not (folder / "pyproject.toml").is_file() or not at(folder, "path"):
            continue
        code = "".join(file.read_text(errors="replace") for file in folder.rglob("*.py"))
        is_apart = _REACHES_OUT.search(code) or _FROM_ELSEWHERE.search(
            (folder / "pyproject.toml").read_text()
        )
        if not is_apart and code.count("\n") <= MOST_LINES and folder.name not in seen:
            seen.add(folder.name)
            yield Published(folder.name, folder)


def stay_on_this_machine(root: Path) -> None:
    """Stand-in rows take the hub's place, and git reaches only the checkouts."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(
        PYTHONPATH=str(Path(__file__).with_name("stand_ins")),
        HF_HUB_OFFLINE="1",
        PRIME_RUNS_MODE="disabled",
        UV_NO_GITHUB_FAST_PATH="1",
        GIT_ALLOW_PROTOCOL="file",
        GIT_CONFIG_COUNT="1",
        GIT_CONFIG_KEY_0=f"url.{(root / 'med-lm-envs').resolve().as_uri()}.insteadOf",
        GIT_CONFIG_VALUE_0="https://github.com/MedARC-AI/med-lm-envs",
    )
