"""A cached venv for each set of requirements that the running interpreter does not meet."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from envyard.modules.module import PACKAGE, Module, split_requirement
from envyard.modules.requirements import is_met, overrides, own_projects, python_suits, requirements, siblings
from envyard.modules.verifiers.releases import attempts, verifiers_api
from envyard.sandbox.cache import admit, hold_for_good
from envyard.util.errors import UsageError
from envyard.util.files import cache_dir
from envyard.util.plain import digest
from envyard.util.text import log
from envyard.util.uv import run_uv

VENV_FORMAT = 1

# Stands in the venv for the running envyard, so that both ends of a socket run the same code.
_SHIM = """\
__path__[:] = [{package!r}]
__file__ = __path__[0] + "/__init__.py"
with open(__file__, "rb") as _source:
    exec(compile(_source.read(), __file__, "exec"))
"""

# A requirement may itself name envyard, and whatever a registry has under that name is not ours.
NEVER_ENVYARD = "envyard; sys_platform == 'none'"


def interpreter_for(module: Module) -> str:
    """A Python that can run the module: this one if possible, else its venv's, built on first use."""
    needed, projects = requirements(module), own_projects(module)
    wanted_python = module.project().get("requires-python", ">=3.11")
    if verifiers_api(module) and sys.version_info >= (3, 14):
        wanted_python += ",<3.14"
    suits = python_suits(wanted_python)
    if suits and not projects and all(map(is_met, needed)):
        return sys.executable
    python = sys.executable if suits else f"{wanted_python},>=3.11"
    needed.append(f"msgspec=={msgspec.__version__}")
    return ensure_venv(module.name, needed, python, projects, overrides(module))


def build_for(module: Module) -> str:
    """Build the module's venv, under the first release of Verifiers that can be installed."""
    for attempt in attempts([module, *siblings(module)]):
        with attempt as chosen:
            python = interpreter_for(chosen)
            break
    return python


def ensure_venv(
    label: str,
    needed: list[str],
    python: str = sys.executable,
    projects: Sequence[Path] = (),
    instead: Sequence[str] = (),
) -> str:
    """The Python of a venv with these packages and the running envyard. Safe to call from many processes.

    uv reads the requirements of `projects` itself. Each of `instead` replaces all requirements of its name.
    """
    from filelock import FileLock

    where = os.path.realpath(python) if os.path.isabs(python) else python
    key = digest(VENV_FORMAT, needed, where, PACKAGE, *((file, file.read_bytes()) for file in projects))
    folder = cache_dir() / "venvs" / key
    executable = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    ready = folder / "requirements.txt"  # written last
    hold_for_good(folder)
    if ready.exists() and executable.exists():
        return str(executable)
    log.info("%s needs a venv of its own (%s). Building it once, in %s", label, ", ".join(needed), folder)
    failure = f"The requirements of {label} could not be installed"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not (ready.exists() and executable.exists()):
                shutil.rmtree(folder, ignore_errors=True)
                run_uv(failure, folder.parent, "venv", "--quiet", "--python", python, str(folder))
                replaced = [NEVER_ENVYARD, *instead]
                (folder / "overrides.txt").write_text("\n".join(replaced), encoding="utf-8")
                install = ["pip", "install", "--python", str(executable), "--overrides", "overrides.txt"]
                if projects:
                    install += [f"--project={projects[0].parent}", *(f"--requirements={f}" for f in projects)]
                    install += [f"--no-sources-package={split_requirement(line)[0]}" for line in replaced]
                run_uv(failure, folder, *install, "--", *needed)
                shim = next(folder.glob("[Ll]ib/**/site-packages")) / "envyard"
                shim.mkdir(exist_ok=True)
                (shim / "__init__.py").write_text(_SHIM.format(package=str(PACKAGE)), encoding="utf-8")
                ready.write_text("\n".join(needed), encoding="utf-8")
                admit(folder)
    except OSError as error:
        raise UsageError(f"Cannot build a venv in {folder}: {error}. Set ENVYARD_CACHE to move it.") from None
    return str(executable)
