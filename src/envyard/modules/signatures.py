"""A module's arguments, read from its source, since it may need a venv before it can be imported."""

import ast
from pathlib import Path
from typing import NamedTuple

from envyard.modules.find import Module


class Argument(NamedTuple):
    """The annotation and the default are source text, and empty if there is none."""

    name: str
    annotation: str = ""
    default: str = ""

    def __str__(self) -> str:
        return f"{self.name}={self.default}" if self.default else self.name


def arguments_of(module: Module) -> list[Argument]:
    """Those of `load_environment`, wherever it is defined, or the fields of a Verifiers taskset's config."""
    for file in (Path(module.entry), *module.sources()):
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and node.name == "load_environment":
                return _of_function(node.args)
            if isinstance(node, ast.ClassDef) and _is_a_config(node):
                fields = (field for field in node.body if isinstance(field, ast.AnnAssign))
                return [Argument(*map(_source, (f.target, f.annotation, f.value))) for f in fields]
    return []


def _is_a_config(node: ast.ClassDef) -> bool:
    return any(_source(base).endswith("TasksetConfig") for base in node.bases)


def _of_function(args: ast.arguments) -> list[Argument]:
    defaults = [None] * (len(args.args) - len(args.defaults)) + args.defaults + args.kw_defaults
    pairs = zip(args.args + args.kwonlyargs, defaults, strict=True)
    named = [Argument(arg.arg, _source(arg.annotation), _source(default)) for arg, default in pairs]
    return named + ([Argument(f"**{args.kwarg.arg}")] if args.kwarg else [])


def _source(node: ast.expr | None) -> str:
    return ast.unparse(node) if node else ""
