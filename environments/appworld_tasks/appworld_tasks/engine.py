"""A world process: the real engine's apps and grader, and the only way to them from the shell.

The model's code is parsed here, by AppWorld's own guard, but is never run here.
"""

import ast
import json
import os
import shutil
import socket
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import appworld
from appworld.common.utils import assert_plus
from appworld.evaluator import evaluate_task
from appworld.requester import _get_api_name_to_doc

import envyard as ey
from appworld_tasks.worlds import Limits, output_name

FAILED = "Execution failed. Traceback:\n"
GRACE = 3.0  # seconds past the time limit, after which the shell is killed
MAX_SENT = 2**26  # characters of API arguments in an episode, all of which the engine keeps

_SHELL = Path(__file__).with_name("shell.py").read_text("utf-8")
_SHELL_PACKAGES = ("pendulum", "freezegun", "dateutil", "tzdata", "six", "typing_extensions", "yaml")
_METHODS = ("request", "get", "post", "put", "patch", "delete")


class ShellLost(Exception):
    """It ended, ignored its time limit, or sent what no shell sends."""


def warm_up(task_id: str) -> None:
    """Fill the engine's caches by playing a task, and leave no world and no thread behind."""
    warnings.filterwarnings("ignore", module="jwt")  # of the apps' short key, at each call
    assert_plus(1, "==", 1)  # imports pytest
    output = output_name()
    with _removed(output):
        world = appworld.AppWorld(task_id, experiment_name=output)
        for app in world.requester.apps:
            _get_api_name_to_doc(app, include_private_apis=True)
        world.safety_guard.is_syntax_safe("import json; print(json.dumps(1))")
        world.task_completed()
        world.close()


def serve(episode: socket.socket) -> None:
    """Answer each call with its result and None, or with None and what went wrong."""
    world = World()
    try:
        for line in episode.makefile("rb"):
            op, arguments = json.loads(line)
            try:
                answer = [getattr(world, op)(**arguments), None]
            except Exception as error:
                if not isinstance(error, ShellLost):
                    traceback.print_exc()
                answer = [None, f"{type(error).__name__}: {error}"]
                world.close_shell()
            episode.sendall(json.dumps(answer).encode() + b"\n")
    finally:
        world.close_shell()


class World:
    _shell: ey.Sandbox | None = None

    def open(self, task_id: str, output: str, limits: dict[str, Any], unsafe: bool) -> int:
        self._limits, self._output = Limits(**limits), output
        self._interactions = self._sent = self._api_calls = 0
        readable = _shell_files()
        # The shell imports its libraries while the apps load.
        shell = self._shell = ey.Sandbox(_SHELL, read=readable, memory_mb=limits["memory_mb"], unsafe=unsafe)
        shell.send(json.dumps([str(path) for path in readable]), 60)
        with _removed(output):  # an absolute name takes the engine's output out of the root
            world = self._world = appworld.AppWorld(
                task_id,
                experiment_name=output,
                max_api_calls_per_interaction=self._limits.max_api_calls_per_interaction,
            )
        # The same server can load and save databases, set the clock and credit any card. Take those
        # routes away, since a path parameter with "../" in it reaches them as well as a URL does.
        router = world.requester.client.app.router
        public = {f"/{app}" for app in world.task.allowed_apps}
        router.routes[:] = [route for route in router.routes if route.path in public]
        names = {app: list(world.apis[app]) for app in sorted(world.task.allowed_apps)}
        start = {"apis": names, "now": world.task.datetime.isoformat(), "seed": world.random_seed, **limits}
        shell.send(json.dumps(start), 60)
        if (said := shell.receive(120)) != "ready":
            raise RuntimeError(f"The shell did not start: {said} {_rest(shell)}")
        return os.getpid()

    def execute(self, code: str) -> dict[str, Any]:
        self._world.requester.reset_requests()
        output = self._refusal(code) or self._run(code.strip())
        if len(output) > (most := self._limits.max_output_chars):
            output = f"{output[:most]}\n[Output cut at {most:,} characters. Print less at a time.]"
        return {
            "output": output.encode(errors="backslashreplace").decode(),
            "completed": self._world.task_completed(),
            "api_calls": self._api_calls,
        }

    def grade(self) -> dict[str, float]:
        """Only these numbers leave: the tests' traces hold the expected values."""
        world = self._world
        with _removed(self._output):
            world._save_state(world.output_db_home_path_on_disk)
            tracker = evaluate_task(world.task_id, self._output, save_report=False)
        world.models.reset_db_home_path()  # the tests may have left the apps on the starting databases
        # Doing nothing passes the tests labelled no_op_pass, so to fail one is to do damage.
        damage = any(test["label"] == "no_op_pass" for test in tracker.failures)
        passed = sum(test["label"] != "no_op_pass" for test in tracker.passes)
        asked = sum(test["label"] != "no_op_pass" for test in tracker.test_data)
        share = 0.0 if damage else passed / asked if asked else float(tracker.success)
        return {"success": float(tracker.success), "tests_passed": share, "collateral_damage": float(damage)}

    def close_shell(self) -> None:
        if self._shell:
            self._shell.close()

    def _refusal(self, code: str) -> str | None:
        """What AppWorld says of code that it does not run."""
        try:
            ast.parse(code.strip())
            is_safe, why = self._world.safety_guard.is_syntax_safe(code)
        except SyntaxError as error:
            return f"{FAILED}Syntax error in line:\n{(error.text or '').rstrip()}\nMessage: {error.msg}"
        except Exception as error:
            return f"{FAILED}The code could not be parsed: {type(error).__name__}: {error}"
        if not is_safe:
            return FAILED + str(why)
        return None if code.strip() else "No code available to execute."

    def _run(self, code: str) -> str:
        assert self._shell is not None
        if self._interactions >= (most := self._limits.max_interactions):
            return f"{FAILED}Exception: Maximum number of executions ({most}) reached."
        self._interactions += 1
        limit = _clock() + self._limits.timeout_seconds
        deadline, answer = limit + GRACE, json.dumps(code)
        while True:
            try:
                self._shell.send(answer, deadline - _clock())
                line = self._shell.receive(deadline - _clock())
                message = json.loads(line)
            except (TimeoutError, EOFError, ValueError, RecursionError, ey.InfraError) as error:
                raise ShellLost(error) from None
            if _clock() > deadline + 1:  # it was suspended, and may have taken that for its time limit
                raise ShellLost("It answered after its time was up.")
            if isinstance(message, str):
                return message
            in_time = _clock() < limit
            answer = json.dumps(self._answer(line))
            if in_time:  # however long that call took, the shell gets its chance to stop
                deadline = max(deadline, _clock() + GRACE)

    def _answer(self, line: str) -> dict[str, Any]:
        """Make the API call that the shell asks for. Nothing in the request is trusted."""
        self._api_calls += 1
        self._sent += len(line)
        try:
            if self._sent > MAX_SENT:
                raise Exception("The arguments of this task's API calls are too large.")
            method, positional, named = json.loads(line, object_hook=_stand_in)
            if method not in _METHODS or len(positional) > 2 or named.keys() & {"client", "track", "show"}:
                raise Exception("This shell does not offer that way of calling an API.")
            return {"result": getattr(self._world.requester, method)(*positional, **named)}
        except Exception as error:
            return {"error": type(error).__name__, "message": str(error)}


def _stand_in(fields: dict[str, Any]) -> Any:
    """For a value that is not JSON, one with its type's name and its text: a request uses no more."""
    if fields.keys() != {"__type__", "__text__"}:
        return fields
    return type(str(fields["__type__"]), (), {"__str__": lambda _: str(fields["__text__"])})()


def _shell_files() -> list[Path]:
    """AppWorld's folder of date helpers, which has nothing of its apps, and then the libraries."""
    origins = [Path(spec.origin) for spec in map(find_spec, _SHELL_PACKAGES) if spec and spec.origin]
    packages = [origin.parent if origin.name == "__init__.py" else origin for origin in origins]
    return [Path(appworld.__file__).with_name("common"), *packages]


def _rest(shell: ey.Sandbox) -> str:
    """The last line of a shell that is dying."""
    line = ""
    try:
        while True:
            line = shell.receive(5)
    except (EOFError, TimeoutError):
        return line


def _clock() -> float:
    return os.times().elapsed  # the engine has frozen those in `time`


@contextmanager
def _removed(folder: str) -> Iterator[None]:
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
