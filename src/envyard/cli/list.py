"""`envyard list`."""

import ast
from pathlib import Path
from typing import Any

from envyard.cli.support import ascii_json
from envyard.core.errors import UsageError
from envyard.hub.find import Module, available
from envyard.hub.pull import origin_of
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
        origin = " ".join(
            filter(
                None, (module["source"], module["version"], module["origin"] and f"from {module['origin']}")
            )
        )
        lines = [f"{module['name']}  ({origin})", module["description"], ", ".join(module["arguments"])]
        print(printable("\n    ".join(filter(None, lines))))


def _describe(module: Module) -> dict[str, Any]:
    """Read from the source, since the module may need a venv before it can be imported."""
    about: dict[str, Any] = {"name": module.name, "source": module.source, "path": module.root}
    about["origin"] = origin_of(module)
    try:
        tree = ast.parse(Path(module.entry).read_bytes())
        arguments = _arguments(tree) or _arguments_elsewhere(module)
        description = (
            module.project().get("description") or (ast.get_docstring(tree) or "").partition("\n")[0]
        )
        return about | {
            "version": module.version(),
            "description": description,
            "arguments": arguments,
        }
    except (SyntaxError, UsageError) as error:
        return about | {"version": None, "description": f"Broken: {error}", "arguments": []}


def _arguments_elsewhere(module: Module) -> list[str]:
    """Those of a function that the entry file imports, or the fields of a Verifiers taskset's config."""
    for tree in (ast.parse(file.read_bytes()) for file in module.sources()):
        if named := _arguments(tree):
            return named
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and any(
                "TasksetConfig" in ast.unparse(b) and "[" not in ast.unparse(b) for b in node.bases
            ):
                fields = (field for field in node.body if isinstance(field, ast.AnnAssign))
                return [
                    ast.unparse(f.target) + (f"={ast.unparse(f.value)}" if f.value else "") for f in fields
                ]
    return []


def _arguments(tree: ast.Module) -> list[str]:
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name == "load_environment":
            args = node.args
            defaults = [None] * (len(args.args) - len(args.defaults)) + args.defaults + args.kw_defaults
            pairs = zip(args.args + args.kwonlyargs, defaults, strict=True)
            named = [arg.arg + (f"={ast.unparse(default)}" if default else "") for arg, default in pairs]
            return named + ([f"**{args.kwarg.arg}"] if args.kwarg else [])
    return []
