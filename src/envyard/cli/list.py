"""`envyard list`."""

import ast
from pathlib import Path
from typing import Any

from envyard.cli.support import ascii_json
from envyard.hub.pull import origin_of
from envyard.modules.find import available
from envyard.modules.load import arguments_of
from envyard.modules.module import Module
from envyard.util.errors import UsageError
from envyard.util.text import say


def list_command(*, json: bool = False) -> None:
    """Show the modules that can be named: those in ./environments, the installed and the bundled.

    Args:
        json: Print one JSON object.
    """
    modules = [_describe(module) for module in available()]
    if json:
        print(ascii_json({"modules": modules}))
        return
    for module in modules:
        facts = module["source"], module["version"], module["origin"] and f"from {module['origin']}"
        origin = " ".join(filter(None, facts))
        lines = [f"{module['name']}  ({origin})", module["description"], ", ".join(module["arguments"])]
        say("\n    ".join(filter(None, lines)))


def _describe(module: Module) -> dict[str, Any]:
    about: dict[str, Any] = {"name": module.name, "source": module.source, "path": module.root}
    about["origin"] = origin_of(module)
    try:
        tree = ast.parse(Path(module.entry).read_bytes())
        arguments = list(map(str, arguments_of(module)))
        summary = (ast.get_docstring(tree) or "").partition("\n")[0]
        description = module.project().get("description") or summary
        return about | {"version": module.version(), "description": description, "arguments": arguments}
    except (SyntaxError, UsageError) as error:
        return about | {"version": None, "description": f"Broken: {error}", "arguments": []}
