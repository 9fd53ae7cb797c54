"""A copy of a module that installs and runs with no checkout of envyard.

    _carried/src/envyard      the part of envyard that plays episodes
    _carried/environments/    the modules that it builds on

The wheel has that folder under a name of its own, and a .pth file that puts it last on the path. So any
number of such wheels share a venv, and an envyard that is really installed there comes first.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import tomli_w

from envyard.hub.contents import publishable
from envyard.modules.find import at, modules_in
from envyard.modules.module import CARRIED, DEFERRED, PACKAGE, Module, read_toml, split_requirement
from envyard.modules.requirements import check_it_can_move, extras, own_projects, requirements, siblings
from envyard.modules.venvs import NEVER_ENVYARD
from envyard.modules.verifiers.releases import NEWEST, verifiers_api
from envyard.util.errors import UsageError
from envyard.util.uv import run_uv

RUNTIME = ["filelock>=3.13", "msgspec>=0.19", "packaging>=24", "uv>=0.10"]
_FILES = ["__init__.py", "_version.py", "bridges/__init__.py"]
_FILES += [f"ui/{name}.py" for name in ("__init__", "progress", "query", "summary", "transcript")]
_FOLDERS = (
    *("core", "data", "evaluation", "grading", "hub", "kinds", "modules", "policies", "rollout", "runs"),
    *("sandbox", "util", "workers", "bridges/verifiers"),
)


def copy_module(module: Module, into: Path) -> Module:
    """The module and those that it builds on, with only the files that the hub would keep."""
    root = Path(module.root)
    if not (root / "pyproject.toml").is_file() or module.top == root:
        raise UsageError(
            f"{module.name} is not a folder with a pyproject.toml beside its code. `envyard init` makes one."
        )
    for key in {"name", "version"} - module.project().keys():
        raise UsageError(f"{root / 'pyproject.toml'} needs a {key} under [project].")
    check_it_can_move(module)
    folder = into / root.name
    _copy(publishable(module), root, folder)
    # A module that was pulled carries its siblings, and no longer lists them.
    for other in (*siblings(module), *modules_in(root / CARRIED / "environments", "local")):
        base = Path(other.root)
        place = folder / CARRIED / "environments" / other.name.replace("-", "_")
        _copy(publishable(other), *((base, place) if base.is_dir() else (base.parent, place.parent)))
    copy = at(folder, "path")
    if copy is None:
        raise UsageError(f"{module.entry} would be left out. Take it out of the module's .gitignore.")
    return copy


def carry_envyard(copy: Module, resolve: bool = True) -> None:
    """Add envyard, and a pyproject.toml that does not name it. Without `resolve`, no registry is asked."""
    folder, carried = Path(copy.root), Path(copy.root, CARRIED)
    if verifiers_api(copy) and not any(b"envyard" in file.read_bytes() for file in copy.sources()):
        return  # Verifiers' own kind goes as it is
    for file in own_projects(copy):
        raise UsageError(
            f"{file.parent.name} tells uv where its requirements come from, and a wheel cannot carry that: "
            'their names would be sought in the registry. Write each as "NAME @ URL" under dependencies, '
            "and take the rest out of [tool.uv]."
        )
    needed = [line for line in requirements(copy) if line not in RUNTIME]
    _copy(_part_that_plays(), PACKAGE, carried / "src/envyard")
    (carried / "pyproject.toml").write_text(
        tomli_w.dumps({"project": {"optional-dependencies": extras()}}), "utf-8"
    )
    private = f"_{copy.top.stem}{CARRIED}"
    (carried / "path.pth").write_text(f"{private}/src\n", encoding="utf-8")

    file = folder / "pyproject.toml"
    fields = read_toml(file.read_text(encoding="utf-8-sig"), file)
    project = {k: v for k, v in fields["project"].items() if k not in ("license-files", "readme", "dynamic")}
    if isinstance(project.get("license"), dict):  # it names a file that the hub drops
        del project["license"]
    if (folder / "README.md").is_file():
        project["readme"] = "README.md"
    apart = bool(needed) and resolve and not _fits_beside_verifiers(needed)
    project["dependencies"] = RUNTIME + needed * (not apart)
    project["optional-dependencies"] = {DEFERRED: needed} if apart else {}
    tools = {name: table for name, table in fields.get("tool", {}).items() if name not in ("hatch", "uv")}
    wheel = _wheel_table(copy, private)
    tables = {
        "project": project,
        "build-system": {"requires": ["hatchling>=1.27"], "build-backend": "hatchling.build"},
        "tool": tools
        | {"hatch": {"build": {"targets": {"wheel": wheel}}, "metadata": {"allow-direct-references": True}}},
    }
    file.write_text(tomli_w.dumps(tables), "utf-8")


def install_into(module: Module, python: str) -> None:
    """Install the module, complete with envyard, in another tool's venv."""
    target = Path(python).expanduser().absolute()
    if not target.exists():
        raise UsageError(f"{python} does not exist. Name a venv, or its Python.")
    with tempfile.TemporaryDirectory(prefix="envyard-") as scratch:
        copy = copy_module(module, Path(scratch))
        carry_envyard(copy)
        fresh = ("--reinstall-package", copy.project()["name"])
        failure = f"{module.name} could not be installed in {python}"
        run_uv(failure, Path(scratch), "pip", "install", "--python", str(target), *fresh, "--", copy.root)


def _part_that_plays() -> list[Path]:
    files = [file for folder in _FOLDERS for file in (PACKAGE / folder).rglob("*.py")]
    files.append(PACKAGE / "grading" / "languages.toml")
    return [PACKAGE / name for name in _FILES] + [file for file in files if file.parent.name != "templates"]


def _wheel_table(copy: Module, private: str) -> dict[str, Any]:
    """The code and the data folders beside it go to the wheel's top, and what is carried to `private`."""
    left = re.compile(rf"tests?|test_.*|conftest\.py|setup\.py|docs|README\.md|pyproject\.toml|{CARRIED}")
    code = copy.top.parent
    shipped = sorted(path for path in code.iterdir() if path == copy.top or not left.fullmatch(path.name))
    prefix = code.relative_to(copy.root)
    return {
        "only-include": [*((prefix / path.name).as_posix() for path in shipped), CARRIED],
        "sources": {CARRIED: private} | ({prefix.as_posix(): ""} if prefix.parts else {}),
        "force-include": {f"{CARRIED}/path.pth": f"{private}.pth"},
        "ignore-vcs": True,
    }


def _fits_beside_verifiers(needed: list[str]) -> bool:
    if any(split_requirement(line)[0] == "verifiers" for line in needed):
        return True
    command = ("pip", "compile", "--quiet", "--python", sys.executable)
    files = ("--overrides", "overrides.txt", "in.txt", "-o", "out.txt")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "overrides.txt").write_text(NEVER_ENVYARD, encoding="utf-8")
        for release in NEWEST.values():
            together = "\n".join([*needed, f"verifiers=={release}"])
            Path(scratch, "in.txt").write_text(together, encoding="utf-8")
            try:
                run_uv("The requirements could not be resolved", Path(scratch), *command, *files)
            except UsageError as error:
                if "unsatisfiable" not in str(error):
                    raise
                return False
    return True


def _copy(files: list[Path], source: Path, target: Path) -> None:
    for file in files:
        place = target / file.relative_to(source)
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, place)
