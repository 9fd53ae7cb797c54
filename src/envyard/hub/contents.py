"""Which of a module's files can be published, and what stands in the way."""

import os
import re
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from envyard.hub.git import git
from envyard.modules.find import canonical
from envyard.modules.module import CARRIED, MADE_HERE, Module
from envyard.modules.requirements import siblings
from envyard.runs.secrets import Secrets
from envyard.util.errors import UsageError

_CLUTTER = "__pycache__ .git .venv .prime .*_cache .hypothesis .idea .vscode *.egg-info".split()
_NO_DATA = ".* licen[cs]e* notice* *.md *.lock *.ipynb makefile dockerfile requirements*.txt".split()
_KEY_FILES = ".env .env.* *.env .netrc .pypirc id_rsa id_ecdsa id_ed25519 *.p12 *.pfx".split()
_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----|(?<![\w-])(?:"
    r"sk-(?=[\w-]*\d)[\w-]{20,}|hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}"
    r"|pit_[A-Za-z0-9]{30,}|AKIA[A-Z0-9]{16}\b|AIza[\w-]{35}|xox[abpr]-[\w-]{20,})",
    re.ASCII,
)


def publishable(module: Module) -> list[Path]:
    """The files to publish. Raises if one holds a key, or if the hub would drop one that is needed."""
    root = Path(module.root)
    if root.is_file():
        refuse_keys([root])
        return [root]
    ignored, files = _ignored(root), list(_walk(root))
    refuse_keys([file for file in files if file not in ignored])
    code = "\n".join(file.read_text(encoding="utf-8", errors="replace") for file in module.sources())
    kept = []
    for file in files:
        place = file.relative_to(root)
        why = "is in .gitignore" if file in ignored else _dropped_by_the_hub(file, place)
        if why is None:
            kept.append(file)
        elif _seems_needed(place, code, file in ignored):
            raise UsageError(
                f"{module.name} seems to need {place}, which would be left out because it {why}. "
                "Keep it as a plain file in a subfolder such as data/, or remove it if it is not needed."
            )
    listed = {module.name, *(other.name for other in siblings(module))}
    for name in re.findall(r"""\b(?:ey|envyard)\.load\(\s*["']([\w-]+)["']""", code):
        if canonical(name) not in listed and not (root / CARRIED).is_dir():
            raise UsageError(
                f"{module.name} loads {name}. List that among the dependencies in its pyproject.toml."
            )
    return kept


def refuse_keys(
    files: list[Path], advice: str = "Remove it, or list the file in the module's .gitignore."
) -> None:
    """Keys are known by their file's name, by their shape, or from the variables that hold them."""
    secrets = Secrets()
    for file in files:
        if _matches(file.name, _KEY_FILES) and not file.name.endswith((".example", ".sample", ".template")):
            raise UsageError(f"{file} is a file for keys, and is never published. {advice}")
        if file.is_symlink():
            continue
        with file.open(encoding="utf-8", errors="replace") as lines:
            for number, line in enumerate(lines, 1):
                if _KEY.search(line) or secrets.hide(line) != line:
                    raise UsageError(
                        f"{file}, line {number}, seems to hold a key, which is never published. {advice}"
                    )


def _walk(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        skipped = [*_CLUTTER, *MADE_HERE, CARRIED] if folder == str(root) else _CLUTTER
        folders[:] = sorted(name for name in folders if not _matches(name, skipped))
        links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
        yield from (Path(folder, name) for name in sorted(names + links) if not name.endswith(".pyc"))


def _ignored(root: Path) -> set[Path]:
    if not (root / ".gitignore").is_file():
        return set()
    with tempfile.TemporaryDirectory() as empty:  # so that no repository around the module has a say
        git("init", "--quiet", "--bare", empty, cwd=root)
        listing = ("ls-files", "-z", "--others", "--ignored", "--exclude-per-directory=.gitignore")
        names = git(f"--git-dir={empty}", f"--work-tree={root}", *listing, cwd=root)
    return {root / name for name in names.split("\0")}


def _dropped_by_the_hub(file: Path, place: Path) -> str | None:
    if file.is_symlink():
        return "is a link"
    if any(part.startswith(".") for part in place.parts):
        return "is hidden"
    if {"outputs", "dist", "build"} & set(place.parts[:-1]):
        return "is in a folder named outputs, dist or build"
    if len(place.parts) == 1 and place.suffix != ".py" and place.name not in ("README.md", "pyproject.toml"):
        return "is at the top of the folder, where the hub keeps only README.md, pyproject.toml and *.py"
    return None


def _seems_needed(place: Path, code: str, is_ignored: bool) -> bool:
    if _matches(place.name, _KEY_FILES):
        return False
    named = re.search(rf"""["'/]{re.escape(place.name)}["']""", code) is not None
    # A name may be put together, as in f"{split}.jsonl", so data that nothing names may be needed too.
    return named or not (is_ignored or any(_matches(part, _NO_DATA) for part in place.parts))


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch(name.lower(), pattern) for pattern in patterns)
