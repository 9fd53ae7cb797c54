"""The shell that runs the model's code, in the sandbox. It holds nothing worth stealing.

It is sent code and answers with the output, each as a JSON string; in between it may ask for API calls.
Its names and its messages are those of AppWorld's own shell.
"""

import io
import json
import linecache
import os
import random
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from datetime import datetime
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

NAMES = """
import builtins, calendar, datetime, itertools, json, math, pendulum, random, re
from collections import Counter, defaultdict
from collections.abc import Iterator
from copy import deepcopy
from functools import reduce
from pendulum import MONDAY, TUESDAY, WEDNESDAY, THURSDAY, FRIDAY, SATURDAY, SUNDAY
from appworld.collections.apis import ApiCollection
from appworld.common.datetime import VanillaDate as Date, VanillaDateTime as DateTime, VanillaTime as Time
from appworld.requester import Requester
"""
CELL = "<python-input-"


class Line:
    """The way to the world. The time limit waits for an exchange to end, so that both stay in step."""

    def __init__(self) -> None:
        self._in, self._out = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        self._lock = threading.Lock()
        self.running = self._overdue = False
        self.seconds = 0.0

    def receive(self) -> Any:
        return json.loads(self._in.readline() or os._exit(0))

    def send(self, line: str) -> None:
        self._out.write(line.encode() + b"\n")
        self._out.flush()

    def ask(self, method: str, *positional: Any, **named: Any) -> Any:
        request = json.dumps([method, positional, named], default=_describe)
        if len(request) > 2**23:
            raise Exception("The arguments of this API call are too large.")
        with self._lock:
            if not self.running:
                raise Exception("APIs can be called only while the code is running.")
            self.send(request)
            answer = self.receive()
        if self._overdue:
            self.on_alarm()
        if "error" in answer:
            known = {"TypeError": TypeError, "ValueError": ValueError, "KeyError": KeyError}
            raise known.get(answer["error"], Exception)(answer["message"])
        return answer["result"]

    def on_alarm(self, *_: object) -> None:
        if signal.SIGCONT in signal.sigpending():  # it was stopped, so the time was not the code's
            os._exit(1)
        self._overdue = self._lock.locked()
        if self.running and not self._overdue:
            raise Exception(f"Execution timed out after {self.seconds:g} seconds.")

    def finish(self, output: str) -> None:
        with self._lock:
            self._overdue = False
            self.send(json.dumps(output))


def _describe(value: Any) -> dict[str, str]:
    return {"__type__": type(value).__name__, "__text__": str(value)}


class ApiCollection(dict[str, Any]):
    """Apps, or one app's APIs, as attributes and as items."""

    def __init__(self, members: dict[str, Any], missing: str) -> None:
        super().__init__(members)
        self._missing = missing

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in self:
            raise Exception(self._missing.format(name))
        return self[name]

    def __dir__(self) -> list[str]:
        return list(self)


class Requester:
    def __init__(self, line: Line) -> None:
        for method in ("request", "get", "post", "put", "patch", "delete"):
            setattr(self, method, partial(line.ask, method))


def _wrap_api_request(line: Line, app: str, api: str) -> Callable[..., Any]:
    def _api_request(**named: Any) -> Any:
        return line.ask("request", app, api, **named)

    return _api_request


class Output(io.StringIO):
    """Keeps the start of what is written, and one character more to show that there was more."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most + 1

    def write(self, text: str) -> int:
        super().write(text[: max(0, self._most - self.tell())])
        return len(text)


def show(*values: Any, **options: Any) -> None:
    """`print`, but a lone list, tuple or dict comes out as JSON, on many lines if it is long."""
    if len(values) == 1 and not options and isinstance(values[0], list | tuple | dict):
        short = json.dumps(values[0])
        values = (short if len(short) < 100 else json.dumps(values[0], indent=1),)
    print(*values, **options)


def refuse_input(*_: Any, **__: Any) -> None:
    raise Exception("input(..) is not allowed. All decisions must be made autonomously.")


def explain(error: BaseException) -> str:
    """A traceback with only the model's own frames."""
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link:
        link.stack[:] = [frame for frame in link.stack if frame.filename.startswith(CELL)]
        link = link.__cause__ or link.__context__
    text = "".join(report.format()).removeprefix("Traceback (most recent call last):\n").rstrip("\n")
    for name in filter(lambda name: name.startswith(CELL), list(linecache.cache)):
        text = text.replace(name, "<python-input>")
    return f"Execution failed. Traceback:\n{text}"


def run(code: str, file: str, names: dict[str, Any], line: Line, most: int) -> str:
    linecache.cache[file] = (len(code), None, [text + "\n" for text in code.splitlines()], file)
    output = Output(most)
    signal.signal(signal.SIGALRM, line.on_alarm)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
    signal.sigtimedwait([signal.SIGCONT], 0)
    try:
        try:
            line.running = True
            signal.setitimer(signal.ITIMER_REAL, line.seconds)
            with redirect_stdout(output), redirect_stderr(Output(0)):
                exec(compile(code, file, "exec", dont_inherit=True), names)
        finally:
            line.running = False
            signal.setitimer(signal.ITIMER_REAL, 0)
        return output.getvalue() if output.getvalue().strip() else "Execution successful."
    except BaseException as error:
        return explain(error)[: most + 1]


def stand_in_for_appworld(common: str) -> None:
    """Of the engine, only its date classes are here. They ask its apps' library for these formats."""

    def parse(*formats: str) -> Callable[[str], Any]:
        return lambda text: dates.DateTime.strptime(text, formats[len(formats) - 1 if "T" in text else 0])

    day, minute, moment, iso = "%Y-%m-%d", "%H:%M", "%Y-%m-%d|%H:%M:%S", "%Y-%m-%dT%H:%M:%S"
    formats = {
        "parse_date": parse(day, iso),
        "parse_time": parse(minute),
        "parse_datetime": parse(moment, iso),
    }
    formats["date_to_string"] = lambda value: format(value, day)
    formats["time_to_string"] = lambda value: format(value, minute)
    formats["datetime_to_string"] = lambda value: format(value, moment)
    modules: dict[str, dict[str, Any]] = {
        "appworld": {"__path__": []},
        "appworld.common": {"__path__": [common]},
        "appworld.apps.api_lib": formats,
        "appworld.collections.apis": {"ApiCollection": ApiCollection},
        "appworld.requester": {"Requester": Requester},
    }
    for name, members in modules.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)
    dates = import_module("appworld.common.datetime")


def main() -> None:
    line = Line()
    common, *libraries = line.receive()
    sys.path += dict.fromkeys(map(os.path.dirname, libraries))
    stand_in_for_appworld(common)
    from freezegun import freeze_time

    names: dict[str, Any] = {"__name__": "__main__"}
    exec(NAMES, names)
    start = line.receive()
    line.seconds = start["timeout_seconds"]
    apps = {
        app: ApiCollection(
            {api: _wrap_api_request(line, app, api) for api in offered},
            f"No API named '{{}}' found in the {app} app.",
        )
        for app, offered in start["apis"].items()
    }
    names["apis"], names["requester"] = ApiCollection(apps, "No app named '{}' found."), Requester(line)
    names["print"], names["input"] = show, refuse_input
    random.seed(start["seed"])
    freeze_time(datetime.fromisoformat(start["now"])).start()
    line.send("ready")
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    for number in range(sys.maxsize):
        line.finish(run(line.receive(), f"{CELL}{number}>", names, line, start["max_output_chars"]))


if __name__ == "__main__":
    main()
