"""Checks that a module's folder has what others need to install and use it."""

import ast
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from envyard.audit.findings import Finding
from envyard.modules.find import Module, canonical
from envyard.modules.requirements import requirements, split_requirement


def packaging(module: Module) -> Iterator[Finding]:
    root = Path(module.root)
    if not root.is_dir():
        return
    project = module.project()
    lacking = [name for name in ("pyproject.toml", "README.md") if not (root / name).is_file()]
    if "pyproject.toml" not in lacking:
        lacking += [
            f"a {key} in pyproject.toml"
            for key in ("name", "version")
            if key not in [*project, *project.get("dynamic", ())]
        ]
        lacking += [f"{name} among its dependencies" for name in _undeclared(module)]
    if lacking:
        detail = f"{module.name} lacks {', '.join(lacking)}."
        yield Finding("packaging", "warning", detail, "Add that, so that the module works on other machines.")


def _undeclared(module: Module) -> list[str]:
    """Packages that it imports, and has only because they happen to be installed here."""
    imported = set()
    for node in (node for file in module.sources() for node in ast.walk(ast.parse(file.read_bytes()))):
        if isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported.add(str(node.module).partition(".")[0])
    imported -= {*sys.stdlib_module_names, "envyard", "msgspec", module.top.stem}
    owners = metadata.packages_distributions() if imported else {}
    declared = {split_requirement(line)[0] for line in requirements(module)}
    packages = (owners[name] for name in imported & owners.keys())
    return sorted(names[0] for names in packages if declared.isdisjoint(map(canonical, names)))
