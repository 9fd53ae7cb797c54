"""The bundled tasks. They are kept in one file, and written out as ordinary task folders."""

import hashlib
import os
import shutil
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from terminal_tasks.folder import cache

DATA = Path(__file__).with_name("data")
SETTINGS = "[agent]\ntimeout_sec = 300\n\n[verifier]\ntimeout_sec = 60\n"
SET_UP = (
    '\n[environment.healthcheck]\ncommand = "bash -e .setup && rm .setup"\nretries = 1\ninterval_sec = 0\n'
)


def files_of(task: dict[str, Any], checking: str) -> dict[str, str]:
    files = {f"environment/{name}": text for name, text in task.get("files", {}).items()}
    if "setup" in task:  # for what a file cannot hold, such as a git repository
        files["environment/.setup"] = task["setup"]
    return files | {
        "instruction.md": task["instruction"],
        "task.toml": SETTINGS + SET_UP * ("setup" in task),
        "solution/solve.sh": f"#!/bin/bash\nset -e\n{task['solution']}",
        "tests/test.sh": "#!/bin/bash\npython3 -IS /tests/checking.py\n",
        "tests/checking.py": checking,
        "tests/check.py": task["check"],
    }


def write_bundled() -> Path:
    tasks, checking = ((DATA / name).read_text("utf-8") for name in ("tasks.toml", "checking.py"))
    folder = cache() / hashlib.sha256((tasks + checking + SETTINGS + SET_UP).encode()).hexdigest()[:16]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        spare = tempfile.mkdtemp(dir=folder.parent)
        for split, named in tomllib.loads(tasks).items():
            for name, task in named.items():
                for file, text in files_of(task, checking).items():
                    path = Path(spare, split, name, file)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(text, "utf-8", newline="")
        with suppress(OSError):  # another process was first
            os.rename(spare, folder)
        shutil.rmtree(spare, ignore_errors=True)
    return folder
