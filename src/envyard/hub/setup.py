"""Running a module's `setup_environment`, which fetches what the module needs beyond packages."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec

from envyard.modules.load import check_arguments, explain, import_file
from envyard.modules.module import Module
from envyard.modules.venvs import build_for
from envyard.util.errors import UsageError

_BOOT = "from envyard.hub.setup import main; main()"


def set_up(module: Module, args: dict[str, Any]) -> int:
    """Build the module's venv, and run its set-up there. Gives the exit code."""
    request = json.dumps([msgspec.to_builtins(module), args])
    return subprocess.run([build_for(module), "-P", "-c", _BOOT, request]).returncode


def main() -> None:
    fields, args = json.loads(sys.argv[1])
    module = msgspec.convert(fields, Module)
    try:
        function = getattr(import_file(Path(module.entry)), "setup_environment", None)
        if function is None and args:
            raise UsageError(f"{module.name} has no setup_environment, so its set-up takes no arguments.")
        if function is None:
            print(f"{module.name} has its packages, and needs nothing more.")
            return
        check_arguments(f"The set-up of {module.name}", function, args)
        function(**args)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        print(f"envyard: {explain(error, module)}", file=sys.stderr)
        sys.exit(2)
