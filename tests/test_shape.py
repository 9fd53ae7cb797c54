"""The import rules."""

import ast
import subprocess
import sys

from support import ROOT

from envyard.hub.staging import _part_that_plays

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


def test_the_part_that_a_pushed_module_carries_imports_nothing_that_is_left_behind():
    carried = {file.relative_to(SOURCE).with_suffix("").parts for file in _part_that_plays()}
    every = {file.relative_to(SOURCE).with_suffix("").parts for file in SOURCE.rglob("*.py")}
    needed = {target[:n] for source, target in imports() if source in carried for n in range(len(target))}
    assert ("ui", "text") in needed and needed & every <= carried
