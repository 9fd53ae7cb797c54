"""Runs check.py, and writes the reward. The agent's code runs as another user, who cannot see this."""

import os
import subprocess
import sys
from pathlib import Path

NOBODY = 65534


def read(name: str) -> str:
    """A plain file's text, less the white space around it."""
    path = Path("/app", name)
    assert path.is_file() and path.resolve() == path, f"{name} is not a file"
    return path.read_text().strip()


def run(command: str, given: str = "") -> str:
    """What it prints, less the white space around it."""
    if subprocess.run(["chown", "-hR", f"{NOBODY}:{NOBODY}", "/app"], capture_output=True).returncode:
        sys.exit("This task needs a second user. Install newuidmap, and give yourself ids in /etc/subuid.")
    variables = {"PATH": os.environ["PATH"], "HOME": "/tmp", "LANG": "C.UTF-8"}
    done = subprocess.run(
        ["bash", "-c", command],
        input=given,
        capture_output=True,
        text=True,
        timeout=10,
        cwd="/app",
        env=variables,
        user=NOBODY,
        group=NOBODY,
    )
    return done.stdout.strip()


os.chmod("/tests", 0o700)
try:
    exec(Path("/tests/check.py").read_text(), {"read": read, "run": run, "Path": Path})
    reward = 1
except Exception as error:
    print(f"{type(error).__name__}: {error}")
    reward = 0
Path("/logs/verifier/reward.txt").write_text(str(reward))
