"""Scripted episodes with known rewards, which `envyard eval` and every bridge must agree on."""

import json
import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
from support import cli, start_cli

from envyard.modules.venvs import ensure_venv

DRIVERS = Path(__file__).with_name("drivers")
GAMES = str(DRIVERS / "games.py")
KINDS = ("single", "multi", "tools")
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'
QUIET = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off", "DO_NOT_TRACK": "1"}


class Case(NamedTuple):
    row: int  # in the mix of KINDS, whose first three rows are one of each
    replies: list[str]
    reward: float


CASES = [
    Case(0, ["SECRET0"], 1.0),
    Case(0, ["wrong"], 0.25),
    Case(0, ["crash"], -1.0),
    Case(1, ["a", "stop"], 2.25),
    Case(1, ["a", "b", "c"], 3.375),  # the turn limit
    Case(1, ["a", "crash"], -2.0),
    Case(2, [CALL, "5"], 5.0),
    Case(2, [CALL, CALL], 10.0),
]
REWARDS = [case.reward for case in CASES]


def as_message(reply):
    if reply != CALL:
        return {"content": reply}
    return {"content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2, "b": 3}}}]}


def write_mix():
    table = "[[env]]\nname = '{0}'\nlabel = '{1}'\nargs = {{ kind = '{1}' }}\n"
    Path("mix.toml").write_text("".join(table.format(GAMES, kind) for kind in KINDS))
    return "mix.toml"


def dataset(trainer, env=None, *flags, name="rows.jsonl"):
    done = cli("dataset", env or write_mix(), "--trainer", trainer, "-o", name, *flags)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()] if "jsonl" in name else name


def kind(name):
    return "-a", json.dumps({"kind": name})


@contextmanager
def served(env, /, *flags, **options):
    with start_cli("serve", env, "--port", 0, *flags, **options) as server:
        try:
            lines = (re.search(r"^Serving .* at (\S+)", line) for line in server.stderr)
            server.url = next(found[1] for found in lines if found)
            yield server
        finally:
            server.send_signal(2)
            server.wait(60)


def venv_with(*packages):
    ours = [f"msgspec=={msgspec.__version__}", "packaging", "filelock"]
    return ensure_venv(packages[0], [*packages, *ours])


def light_venv():
    return venv_with("openenv==0.10.0", "skyrl-gym==0.4.0")


def drive(python, driver, *arguments):
    """Runs a script among the real package's classes. Arguments and result are JSON."""
    command = [python, "-P", str(DRIVERS / driver), json.dumps(arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **QUIET}, timeout=500)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout.splitlines()[-1])
