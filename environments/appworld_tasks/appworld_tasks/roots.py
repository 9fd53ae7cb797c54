"""A data root: where it is, whether it is whole, and its tasks. None of this needs the engine."""

import hashlib
import json
import os
import shlex
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import envyard as ey

SPLITS = ("train", "dev", "test_normal", "test_challenge")
APPS = (
    *("admin", "api_docs", "supervisor", "amazon", "file_system", "gmail", "phone"),
    *("simple_note", "splitwise", "spotify", "todoist", "venmo"),
)
DEMO_MARK = "data/DEMO"

_TRUTH = ("answer", "metadata", "private_data", "public_data", "test_data")
_TASK_FILES = ("specs.json", "ground_truth/evaluation.py", *(f"ground_truth/{name}.json" for name in _TRUTH))


def locate(root: str | None, demo: bool) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "envyard"
    cache = Path(os.environ.get("ENVYARD_CACHE") or home).absolute() / "appworld"
    if not isinstance(root, str | os.PathLike | None):
        raise ey.UsageError(f"root must be a folder's path, but is {root!r}.")
    if not demo:
        return Path(root or os.environ.get("APPWORLD_ROOT") or cache / "official").expanduser().resolve()
    if root:
        raise ey.UsageError("Give root or demo, not both: the demo has a root of its own.")
    source = b"".join(file.read_bytes() for file in sorted(Path(__file__).with_name("demo").glob("*.py")))
    return cache / f"demo-{hashlib.sha256(source).hexdigest()[:12]}"


def is_demo(root: Path) -> bool:
    return (root / DEMO_MARK).exists()


def read_splits(root: Path) -> dict[str, list[str]]:
    """The ids of each split's tasks. A line may have a tag after a colon."""
    files = sorted((root / "data/datasets").glob("*.txt"), key=lambda f: (*SPLITS, f.stem).index(f.stem))
    return {
        file.stem: [line.partition(":")[0].strip() for line in lines if line.strip()]
        for file in files
        if (lines := file.read_text("utf-8", "replace").strip().splitlines())
    }


def read_tasks(root: Path, ids: list[str]) -> list[dict[str, Any]]:
    """What may be known of each task before it is solved."""
    variants = Counter(task_id.partition("_")[0] for task_id in ids)
    tasks = []
    for task_id in ids:
        folder, scenario = root / "data/tasks" / task_id, task_id.partition("_")[0]
        try:
            specs = json.loads((folder / "specs.json").read_bytes())
            metadata = json.loads((folder / "ground_truth/metadata.json").read_bytes())
            told = {name: specs[name] for name in ("instruction", "supervisor", "datetime")}
            about = {
                "scenario": scenario,
                "variants": variants[scenario],
                "difficulty": metadata["difficulty"],
            }
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise ey.UsageError(f"The task in {folder} cannot be read: {error!r}.") from None
        tasks.append({"task_id": task_id, **about, **told, "demo": is_demo(root)})
    return tasks


def read_solution(root: Path, task_id: str) -> str | None:
    """Code that solves a task. AppWorld withholds it for the test splits."""
    file = root / "data/tasks" / task_id / "ground_truth/compiled_solution.py"
    return f"{file.read_text('utf-8').strip()}\n\nsolution(apis, requester)" if file.exists() else None


def export(root: Path, file: Path) -> int:
    splits = read_splits(root).items()
    lines = [json.dumps({"split": name, **task}) for name, ids in splits for task in read_tasks(root, ids)]
    try:
        file.write_text("\n".join(lines) + "\n", "utf-8")
    except OSError as error:
        raise ey.UsageError(f"Cannot write {file}: {error.strerror}.") from None
    return len(lines)


def fault_of(file: Path, opening: bytes = b"") -> str | None:
    try:
        with file.open("rb") as stream:
            head = stream.read(64)
    except OSError:
        return f"{file} is missing"
    if head.startswith(b"version https://git-lfs"):
        return f"{file} is a Git LFS pointer, not the file itself"
    return None if head and head.startswith(opening) else f"{file} is empty or damaged"


def faults(root: Path, needed: Iterable[str] = ()) -> list[str]:
    """What is wrong with the data, which must have these splits."""
    data, splits = root / "data", read_splits(root)
    found = [f'the split "{name}" is missing' for name in needed if name not in splits]
    found += [] if splits or found else [f"{data / 'datasets'} holds no split"]
    checks = [fault_of(data / f"base_dbs/{app}.db", b"SQLite format 3") for app in APPS]
    checks += [fault_of(data / f"api_docs/standard/{app}.json", b"{") for app in APPS if app != "admin"]
    checks += [fault_of(data / f"datasets/{name}.txt") for name in splits]
    for task_id in dict.fromkeys(task_id for ids in splits.values() for task_id in ids):
        folder = data / "tasks" / task_id
        checks += [fault_of(folder / name) for name in _TASK_FILES]
        checks.append(None if any(folder.glob("dbs/*")) else f"{folder / 'dbs'} is missing")
    return found + [fault for fault in checks if fault]


def listed(found: list[str]) -> str:
    return "; ".join(found[:3]) + (f"; and {len(found) - 3} more" if len(found) > 3 else "")


def require(root: Path, needed: Iterable[str] = ()) -> None:
    """Raise `UsageError`, with the command to run, unless the root is whole."""
    argument = "" if root == locate(None, False) else f" -a {shlex.quote(json.dumps({'root': str(root)}))}"
    command = f"`envyard setup appworld-tasks{argument}`"
    if not (root / "data").exists():
        raise ey.UsageError(
            f"There is no AppWorld data in {root}. Fetch it with {command}, "
            """or play the demo tasks with -a '{"demo": true}'."""
        )
    if found := faults(root, needed):
        raise ey.UsageError(
            f"The data is incomplete: {listed(found)}. Move {root / 'data'} aside, and run {command}."
        )
