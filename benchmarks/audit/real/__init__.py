"""Real reward functions of public projects, labelled, for measuring `envyard check`.

A part of the benchmark is a file `PART.toml` with one table for each reward, and a module `PART.py` with
the functions that build its rows. Code, prompts and data are read from git directories at run time.

These keys of a table say how its reward is prepared:

- `repository`, `commit` and `file` locate the source, and `functions` names what is called and summed.
- `rows` names the row builder, which is given a `Source` for the reward's own repository.
- `extract` lists the top-level definitions to keep, with all they use. Without it the file is kept whole.
- `beside` maps further files to such a list, where an empty list keeps the file whole. They are written
  at their own paths for the reward to import. If `file` is one of them, the reward is only the adapter.
- `prelude` and `adapter` are code that goes before and after the source.
- `dependencies` become the reward's inline script metadata.
"""

import importlib
import json
import tomllib
from pathlib import Path
from typing import Any

from .source import Source, extract

HERE = Path(__file__).parent
IMPORT_BESIDE = "import os, sys\nsys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))"


def labels(part: str) -> dict[str, Any]:
    """Return the tables of one part of the benchmark, by the name of the reward."""
    return tomllib.loads((HERE / f"{part}.toml").read_text(encoding="utf-8"))


def prepare(name: str, repositories: Path, out: Path) -> tuple[str, dict[str, Any]]:
    """Write a reward and its rows into `out`, and return the ENV and the arguments that check it."""
    part = next((path.stem for path in sorted(HERE.glob("*.toml")) if name in labels(path.stem)), None)
    if part is None:
        raise KeyError(f"No part of the benchmark has a reward named {name!r}.")
    table = labels(part)[name]
    source = Source(repositories, table["repository"], table["commit"])
    out = out.resolve()

    beside = table.get("beside", {})
    files = {path: _code(source, path, names) for path, names in beside.items()}
    dependencies = table.get("dependencies")
    pieces = [
        dependencies and f"# /// script\n# dependencies = {json.dumps(dependencies)}\n# ///",
        beside and IMPORT_BESIDE,
        table.get("prelude"),
        table["file"] not in beside and _code(source, table["file"], table.get("extract", [])),
        table.get("adapter"),
    ]
    files[f"{name}.py"] = "\n\n".join(piece for piece in pieces if piece)
    build = getattr(importlib.import_module(f"{__name__}.{part}"), table["rows"])
    files["rows.jsonl"] = "".join(json.dumps(row) + "\n" for row in build(source))

    for path, text in files.items():
        (out / path).parent.mkdir(parents=True, exist_ok=True)
        (out / path).write_text(text, encoding="utf-8")
    return f"{out / name}.py:{','.join(table['functions'])}", {"path": str(out / "rows.jsonl")}


def _code(source: Source, path: str, names: list[str]) -> str:
    return extract(source.code(path), names) if names else source.code(path)
