"""The `envyard` command. Exit codes: 0 done, 1 a missing score or a fault, 2 bad input, 130 interrupted."""

import io
import os
import sys

from envyard._version import __version__
from envyard.core.errors import UsageError, one_line
from envyard.core.system import load_dotenv
from envyard.core.text import printable
from envyard.ui.progress import show_notices

_COMMANDS = (
    *("eval", "check", "train", "run", "serve", "dataset"),
    *("view", "report", "compare", "rescore", "export"),
    *("list", "init", "install", "uninstall", "setup", "push", "pull"),
)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        code = _dispatch()
        sys.stdout.flush()
    except UsageError as error:
        print(f"envyard: {printable(str(error))}", file=sys.stderr)
        code = 2
    except KeyboardInterrupt:
        print("envyard: interrupted", file=sys.stderr)
        code = 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        code = 141
    sys.exit(code)


def _dispatch() -> int:
    from cyclopts import App, CycloptsError, Parameter

    app = App(
        name="envyard",
        help="Evaluate language models on reinforcement-learning environments.",
        version=__version__,
        default_parameter=Parameter(negative=(), show_default=False),
    )
    for name in _COMMANDS:
        app.command(f"envyard.cli.{name}:{name}_command", name=name)
    try:
        command, bound, _ = app.parse_args(exit_on_error=False, print_error=False)
    except CycloptsError as error:
        raise UsageError(one_line(error)) from None
    load_dotenv()
    with show_notices():
        return command(*bound.args, **bound.kwargs) or 0
