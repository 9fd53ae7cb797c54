"""The Prime hub, through the official `prime` command: uploading a staged module and its saved runs."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from envyard.modules.find import EDITABLE, canonical
from envyard.modules.module import Module
from envyard.modules.venvs import ensure_venv
from envyard.modules.verifiers.releases import verifiers_api
from envyard.util.errors import UsageError, one_line
from envyard.util.files import read_object
from envyard.util.plain import dumps, map_texts
from envyard.util.text import log
from envyard.util.uv import find_uv, uv_environment

PRIME = "prime==0.18.0"


class PrimeFailed(UsageError):
    """The `prime` command failed. `said` is all that it printed."""

    def __init__(self, command: str, said: str) -> None:
        gist = one_line(" ".join(said.splitlines()[-6:]))
        keyless = any(word in said.lower() for word in ("api key", "unauthorized"))
        advice = " Set PRIME_API_KEY, here or in .env." if keyless else ""
        super().__init__(f"`prime {command}` failed: {gist}{advice}")
        self.said = said


def prime(*arguments: str, cwd: Path) -> str:
    """What it printed. Its warnings are shown. It finds its key in PRIME_API_KEY or from `prime login`."""
    python = ensure_venv("prime", [PRIME], sys.executable if sys.version_info < (3, 14) else ">=3.11,<3.14")
    env = uv_environment() | {
        "PATH": f"{Path(find_uv()).parent}{os.pathsep}{os.environ.get('PATH', '')}",  # it builds with uv
        "PRIME_DISABLE_VERSION_CHECK": "1",
        "PYTHONIOENCODING": "utf-8",
        "PYTHONWARNINGS": "default::UserWarning",  # which is all that it says of a sample that it skips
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
    for warning in re.findall(r"\b(?:User)?Warning: (.+)", done.stdout):
        log.warning("prime warns: %s", one_line(warning))
    if done.returncode:
        raise PrimeFailed(" ".join(arguments[:2]), done.stdout)
    return done.stdout


RUN_FILES = ("metadata.json", "results.jsonl")
_PUSHED = ".pushed.json"  # in a run's folder: the modules on the hub that have the run
_OF_THIS_MACHINE = ("cwd", "env_path", "rescored_from")


def push_module(copy: Module, public: bool) -> tuple[str, bool]:
    """Upload a staged module. Gives its OWNER/NAME, and whether the hub lacked this content."""
    flags = ("--visibility", "PUBLIC" if public else "PRIVATE", "--runtime", verifiers_api(copy) or "v0")
    staged = _contents(Path(copy.root))  # before prime builds there
    try:
        said, is_new = prime("env", "push", "--path", copy.root, *flags, cwd=Path(copy.root)), True
    except PrimeFailed as error:
        if not re.search("content hash.*already exists", error.said, re.IGNORECASE):
            raise
        said, is_new = error.said, False
    slug = re.search(r"(?:Created|existing) environment: (\S+/\S+)", said)
    if slug is None:
        raise UsageError(f"prime did not say where the module went: {one_line(said)[-500:]}")
    if not is_new:
        _confirm(f"{slug[1]}@{copy.version() or 'latest'}", staged)
    return slug[1], is_new


def _confirm(release: str, staged: dict[Path, bytes]) -> None:
    """The hub learns a content hash before the files arrive, so it may know one and lack the files."""
    with tempfile.TemporaryDirectory(prefix="envyard-") as scratch:
        try:
            prime("env", "pull", release, "--target", scratch, cwd=Path(scratch))
            if _contents(Path(scratch)) == staged:
                return
            why = "It gives other files."
        except PrimeFailed as error:
            why = str(error)
    raise UsageError(
        f"The hub has seen this content, but does not give it back as {release}. An earlier push may have "
        f"stopped half way. Raise `version` in pyproject.toml, and push again. {why}"
    )


def _contents(folder: Path) -> dict[Path, bytes]:
    """A hash of each file, but for prime's own notes."""
    names = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    return {
        name: sha256((folder / name).read_bytes()).digest() for name in names if name.parts[0] != ".prime"
    }


def saved_runs(module: Module) -> list[Path]:
    """List a module's finished runs, beside the module or under ./outputs."""
    bases = Path(module.root), Path()
    files = {file.resolve() for base in bases for file in base.glob("outputs/evals/*/*/metadata.json")}
    return sorted(
        file.parent
        for file in files
        if canonical(str((run := _read(file)).get("env_id"))) == module.name
        and run.get("summary", True)  # null while it is being written; vf-eval's runs have none
        and file.with_name("results.jsonl").is_file()
    )


def push_run(run: Path, slug: str, public: bool) -> bool:
    """Upload a saved run. Gives False if it was uploaded there before and has not changed."""
    metadata, pushed = _read(run / "metadata.json"), _read(run / _PUSHED).get("pushed", {})
    stamp = [metadata.get("time"), (run / "results.jsonl").stat().st_size]
    if pushed.get(slug) == stamp:
        return False
    with tempfile.TemporaryDirectory(prefix="envyard-") as scratch:
        shutil.copy(run / "results.jsonl", scratch)
        Path(scratch, "metadata.json").write_bytes(dumps(_without_paths(metadata)))
        prime("eval", "push", scratch, "--env", slug, *(["--public"] if public else []), cwd=Path(scratch))
    with suppress(OSError):
        (run / _PUSHED).write_bytes(dumps({"format_version": 1, "pushed": pushed | {slug: stamp}}))
    return True


def _without_paths(metadata: dict[str, Any]) -> dict[str, Any]:
    shared = {key: value for key, value in metadata.items() if key not in _OF_THIS_MACHINE}
    return dict(map_texts(shared, lambda text: EDITABLE if text.endswith(f" {EDITABLE}") else text))


def _read(file: Path) -> dict[str, Any]:
    try:
        return read_object(file)
    except UsageError:
        return {}
