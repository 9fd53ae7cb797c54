"""`envyard list`."""

import ast
from pathlib import Path
from typing import Any

from envyard.cli.support import ascii_json
from envyard.core.errors import UsageError
from envyard.hub.find import Module, available
from envyard.ui.text import printable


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
        origin = " ".join(filter(None, (module["source"], module["version"])))
        lines = [f"{module['name']}  ({origin})", module["description"], ", ".join(module["arguments"])]
        print(printable("\n    ".join(filter(None, lines))))


def _describe(module: Module) -> dict[str, Any]:
    """Read from the source, since the module may need a venv before it can be imported."""
    about: dict[str, Any] = {"name": module.name, "source": module.source, "path": module.root}
    try:
        tree = ast.parse(Path(module.entry).read_bytes())
        description = (
            module.project().get("description") or (ast.get_docstring(tree) or "").partition("\n")[0]
        )
        return about | {
            "version": module.version(),
            "description": description,
            "arguments": _arguments(tree),
        }
    except (SyntaxError, UsageError) as error:
        return about | {"version": None, "description": f"Broken: {error}", "arguments": []}


def _arguments(tree: ast.Module) -> list[str]:
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name == "load_environment":
            args = node.args
            defaults = [None] * (len(args.args) - len(args.defaults)) + args.defaults + args.kw_defaults
            pairs = zip(args.args + args.kwonlyargs, defaults, strict=True)
            named = [arg.arg + (f"={ast.unparse(default)}" if default else "") for arg, default in pairs]
            return named + ([f"**{args.kwarg.arg}"] if args.kwarg else [])
    return []
