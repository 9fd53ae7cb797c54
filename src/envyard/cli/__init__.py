"""The `envyard` command. Exit codes: 0 done, 1 a missing score or a fault, 2 bad input, 130 interrupted."""

import io
import os
import sys

from envyard._version import __version__
from envyard.ui.progress import show_notices
from envyard.util.errors import UsageError, one_line
from envyard.util.system import load_dotenv
from envyard.util.text import printable

_COMMANDS = {
    "init": "Start a new module from a template.",
    "check": "Look for faults in an environment's reward and tasks.",
    "eval": "Evaluate a model on an environment, and save the run.",
    "run": "Evaluate the models and environments of an experiment file.",
    "train": "Train a model on an environment with GRPO.",
    "view": "Read runs and their transcripts in the terminal.",
    "report": "Write scores, comparisons and transcripts as one web page.",
    "compare": "Test whether one run is better than another.",
    "tasks": "Show how often each task is solved, and list some for --tasks.",
    "scan": "Have a judge label each transcript of a run.",
    "rescore": "Grade a run's saved replies again, with today's reward.",
    "export": "Turn good rollouts into fine-tuning data.",
    "dataset": "Write an environment's tasks for another trainer.",
    "serve": "Offer an environment to other programs, over OpenEnv.",
    "list": "List the modules that a name finds.",
    "install": "Install a module from a folder, git, PyPI or the Prime hub.",
    "uninstall": "Remove an installed module.",
    "setup": "Build a module's venv, and fetch its data.",
    "cache": "Show the cached venvs and images, or remove those that are not in use.",
    "push": "Check a module, and publish it on the Prime hub.",
    "pull": "Fetch a module's source from the Prime hub.",
}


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
        help="Check, evaluate, train on and publish reinforcement-learning environments for language models.",
        version=__version__,
        default_parameter=Parameter(negative=(), show_default=False),
    )
    for place, (name, description) in enumerate(_COMMANDS.items()):
        app.command(f"envyard.cli.{name}:{name}_command", name=name, help=description, sort_key=place)
    try:
        command, bound, _ = app.parse_args(exit_on_error=False, print_error=False)
    except CycloptsError as error:
        raise UsageError(one_line(error)) from None
    load_dotenv()
    with show_notices():
        return command(*bound.args, **bound.kwargs) or 0
