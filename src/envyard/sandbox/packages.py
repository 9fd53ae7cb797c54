"""The third-party packages that graded code and its tests can import."""

import compileall
import os
import re
import shutil
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

from envyard.sandbox.cache import admit, hold_for_good
from envyard.util.errors import UsageError
from envyard.util.files import cache_dir, writing_to
from envyard.util.plain import digest
from envyard.util.system import off_the_clock
from envyard.util.text import log
from envyard.util.uv import run_uv

USUAL = ("numpy", "scipy", "sympy", "mpmath", "sortedcontainers")  # offered wherever they are installed

_NAME = re.compile(r"[A-Za-z0-9][\w.-]*")


@cache
def package_files(wanted: tuple[str, ...]) -> dict[str, str]:
    """The top-level files and folders of the usual packages and of the `wanted` requirements, by name.

    They are this interpreter's own if it has every one. Otherwise they are installed once, in the cache.
    """
    with off_the_clock():
        everything = sorted({*wanted, *filter(_installed, USUAL)})
        if all(map(_installed, wanted)):
            return _files_of(everything)
        return {path.name: str(path) for path in _install(everything).iterdir()}


def _installed(requirement: str) -> metadata.Distribution | None:
    """The distribution, if the requirement is a bare name and this interpreter has it."""
    return (
        next(iter(metadata.distributions(name=requirement)), None) if _NAME.fullmatch(requirement) else None
    )


def _files_of(names: list[str]) -> dict[str, str]:
    found = {}
    for distribution in filter(None, map(_installed, names)):  # the list grows by their dependencies
        needs = (_NAME.match(line) for line in distribution.requires or () if "extra ==" not in line)
        names += {need[0] for need in needs if need} - set(names)
        listing = (
            distribution.read_text("RECORD") or distribution.read_text("top_level.txt") or distribution.name
        )
        for top in {re.split("[/,]", line)[0] for line in listing.splitlines()} - {"", "..", "__pycache__"}:
            found[top] = str(distribution.locate_file(top))
    return found


def _install(requirements: list[str]) -> Path:
    import fcntl

    if bad := [each for each in requirements if not _NAME.match(each)]:
        raise UsageError(f'packages must be requirements, such as "pandas==2.0.3", but has {bad[0]!r}.')
    python = os.path.realpath(sys.executable)
    folder = cache_dir() / "packages" / digest(requirements, python)
    hold_for_good(folder)
    with writing_to(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                log.info("Installing %s for the code grader, once, in %s", ", ".join(requirements), folder)
                partial = folder.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                flags = ("--python", python, "--compile-bytecode", "--target", str(partial))
                failure = "The code grader's packages could not be installed"
                run_uv(failure, folder.parent, "pip", "install", *flags, "--", *requirements)
                partial.rename(folder)
                admit(folder)
    return folder


@cache
def precompile(folder: str) -> None:
    """Write a package's bytecode. The sandbox cannot, and would compile it anew in the code's time."""
    if os.access(folder, os.W_OK):
        with off_the_clock():
            compileall.compile_dir(folder, quiet=2, rx=re.compile(re.escape(folder) + ".*/tests/"))
