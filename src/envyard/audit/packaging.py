"""Checks of the files that others need to install a module."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from envyard.audit.probes import Finding
from envyard.modules.module import Module, split_requirement
from envyard.modules.requirements import requirements, siblings
from envyard.workers.handle import ModuleHandle


async def packaging(module: Module, handle: ModuleHandle) -> list[Finding]:
    root = Path(module.root)
    if not root.is_dir():
        return []
    lacking, project = (
        [name for name in ("README.md", "pyproject.toml") if not (root / name).is_file()],
        module.project(),
    )
    if "pyproject.toml" not in lacking:
        given = [*project, *project.get("dynamic", ())]
        lacking += [f"a {key} in pyproject.toml" for key in ("name", "version") if key not in given]
        declared = [split_requirement(line)[0] for line in (*requirements(module), *module.declared())]
        undeclared = await handle.undeclared(
            sorted(_imported(module)), sorted({*declared, "msgspec"} - {"envyard"})
        )
        lacking += [f"{name} among its dependencies" for name in undeclared]
    detail = f"{module.name} lacks {', '.join(lacking)}."
    fix = "Add that, so that the module works on other machines."
    return [Finding("packaging", "warning", detail, fix, cause=module.name)] if lacking else []


def _imported(module: Module) -> set[str]:
    names = {name for file in module.sources() for name in _imports(ast.parse(file.read_bytes()))}
    own = {
        path.stem
        for each in (module, *siblings(module))
        for path in (each.top, *each.code(), *Path(each.root).glob("*"))
    }
    return names - own - {*sys.stdlib_module_names, "envyard"}


def _imports(node: ast.AST) -> Iterator[str]:
    """List the packages that code needs, except those in a `try` or only for a type checker."""
    if isinstance(node, ast.Import):
        yield from (alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and not node.level:
        yield str(node.module).partition(".")[0]
    elif isinstance(node, ast.Try) and any(
        "ImportError" in ast.unparse(h.type) or "NotFound" in ast.unparse(h.type)
        for h in node.handlers
        if h.type
    ):
        return
    elif not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child)
