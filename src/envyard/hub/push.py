"""Uploading a staged module, and its saved runs, to the Prime hub."""

import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from envyard.core.errors import UsageError, one_line
from envyard.core.files import read_object
from envyard.core.plain import dumps, map_texts
from envyard.hub.prime import PrimeFailed, prime
from envyard.modules.find import Module, canonical
from envyard.modules.records import EDITABLE
from envyard.modules.requirements import verifiers_api

RUN_FILES = ("metadata.json", "results.jsonl")
_PUSHED = ".pushed.json"  # in a run's folder: the modules on the hub that have the run
_OF_THIS_MACHINE = ("cwd", "env_path", "rescored_from")


def push_module(copy: Module, public: bool) -> tuple[str, bool]:
    """Its OWNER/NAME, and whether the hub lacked this very content."""
    flags = ("--visibility", "PUBLIC" if public else "PRIVATE", "--runtime", verifiers_api(copy) or "v0")
    try:
        said, is_new = prime("env", "push", "--path", copy.root, *flags, cwd=Path(copy.root)), True
    except PrimeFailed as error:
        if not re.search("content hash.*already exists", error.said, re.IGNORECASE):
            raise
        said, is_new = error.said, False
    slug = re.search(r"(?:Created|existing) environment: (\S+/\S+)", said)
    if slug is None:
        raise UsageError(f"prime did not say where the module went: {one_line(said)[-500:]}")
    return slug[1], is_new


def saved_runs(module: Module) -> list[Path]:
    """Its runs that have ended, beside the module or under ./outputs."""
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
    """False if the run, as it is now, was uploaded there before."""
    metadata, pushed = _read(run / "metadata.json"), _read(run / _PUSHED).get("pushed", {})
    stamp = [metadata.get("time"), (run / "results.jsonl").stat().st_size]
    if pushed.get(slug) == stamp:
        return False
    with tempfile.TemporaryDirectory(prefix="envyard-") as scratch:
        shutil.copy(run / "results.jsonl", scratch)
        Path(scratch, "metadata.json").write_bytes(dumps(_without_paths(metadata)))
        prime("eval", "push", scratch, "--env", slug, *["--public"] * public, cwd=Path(scratch))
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
