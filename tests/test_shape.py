"""The import rules, and the public surface."""

import ast
import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from support import ROOT

import envyard as ey
from envyard.cli import _COMMANDS
from envyard.core.dataset_env import Options as EnvOptions
from envyard.rollout.options import Options
from envyard.runs.summary import Summary
from envyard.train.config import Config, HeldOut

SOURCE = ROOT / "src" / "envyard"


def imports():
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                for name in (f"{base}{alias.name}".split(".") for alias in node.names):
                    if name[0] == "envyard":
                        yield path.relative_to(SOURCE).with_suffix("").parts, (*name[1:], "")


def test_core_imports_nothing_else_of_ours_and_nothing_imports_the_cli():
    edges = {(source[0], target[0]) for source, target in imports()}
    assert {target for source, target in edges if source == "core"} == {"core"}
    assert {source for source, target in edges if target == "cli"} == {"cli", "__main__"}


def test_no_bridge_imports_another():
    pairs = {(source[1], target[1]) for source, target in imports() if source[0] == target[0] == "bridges"}
    assert pairs and [pair for pair in pairs if pair[0] != pair[1]] == []


def test_the_package_and_a_worker_need_only_msgspec():
    code = "import sys; old = {*sys.modules}; import envyard.workers.boot; print(*{*sys.modules} - old)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    outside = {name.partition(".")[0] for name in loaded.split()} - sys.stdlib_module_names
    assert outside - {"typing_extensions"} == {"envyard", "msgspec"}


def call_shape(func):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(func).parameters.values()]
    return str(inspect.Signature([p if p.default is p.empty else p.replace(default=...) for p in parameters]))


def surface():
    for name in ey.__all__:
        thing = getattr(ey, name)
        if inspect.isfunction(thing):
            yield f"{name}{call_shape(thing)}"
        elif hasattr(thing, "__struct_fields__"):
            yield f"{name}: {' '.join(thing.__struct_fields__)}"
        elif (
            inspect.isclass(thing)
            and thing.__module__.startswith("envyard")
            and not issubclass(thing, Exception)
        ):
            yield f"{name}{call_shape(thing)}"
            methods = inspect.getmembers(thing, inspect.isfunction)
            yield from (f"{name}.{method}{call_shape(func)}" for method, func in methods if method[0] != "_")
        else:
            yield name
    yield f"environment options: {' '.join(EnvOptions.__annotations__)}"
    yield f"evaluate options: {' '.join(Options.__annotations__)}"
    yield f"summary: {' '.join(Summary.__struct_fields__)}"
    yield f"training config: {' '.join(Config.__struct_fields__)}"
    yield f"training config, [eval]: {' '.join(HeldOut.__struct_fields__)}"
    for bridge in sorted(SOURCE.glob("bridges/[!_]*.py")):  # read, since most import their trainers
        [names] = re.findall(r"^__all__ = (.*)", bridge.read_text(), re.MULTILINE)
        yield f"bridges.{bridge.stem}: {' '.join(ast.literal_eval(names))}"
    for name in _COMMANDS:
        command = getattr(import_module(f"envyard.cli.{name}"), f"{name}_command")
        yield f"envyard {name}: {' '.join(inspect.signature(command).parameters)}"


def test_the_reference_names_every_export_and_command():
    page = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in (*ey.__all__, *_COMMANDS) if not re.search(f"`{name}[` ]", page)] == []


def test_the_public_surface_is_the_pinned_one():
    """Users' programs must keep working: add to surface.txt, but take nothing away."""
    pinned = Path(__file__).with_name("surface.txt").read_text().splitlines()
    assert [line.replace("=Ellipsis", "=...") for line in surface()] == pinned
