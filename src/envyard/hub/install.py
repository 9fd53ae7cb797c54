"""Installing a module: its files go to a folder of their own, and its requirements to a venv."""

import hashlib
import os
import re
import shutil
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from msgspec.structs import replace

from envyard.hub import git
from envyard.hub.pull import SLUG, download, folder_name
from envyard.modules.find import (
    EDITABLE,
    RECORD,
    Record,
    at,
    canonical,
    find,
    find_named,
    is_entry,
    modules_dir,
    recorded_names,
)
from envyard.modules.module import Module, split_requirement
from envyard.modules.venvs import build_for
from envyard.util.errors import UsageError
from envyard.util.plain import dumps
from envyard.util.uv import run_uv

_NAME = re.compile(r"[a-z0-9][a-z0-9.-]*")
_LOOKS_LIKE_A_PATH = re.compile(r"^([.~/]|environments/)|\.(py|whl|tar\.gz)$")


def install(source: str) -> Module:
    """Install a module. It replaces one of the same name, but only once all has gone well."""
    home = modules_dir()
    try:
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=home) as scratch:
            new = Path(scratch, "new").resolve()
            new.mkdir()
            root, origin = _fetch(source, new)
            module = at(root, "installed")
            if module is None or not any(map(is_entry, module.sources())):
                raise UsageError(f"{source} is no module: it has neither a load_environment nor a taskset.")
            # A wheel's metadata is looked up by its name, which need not be that of its package.
            wheel = _distribution_in(root) if root.is_relative_to(new) else None
            module = replace(module, name=wheel.name if wheel else module.name, origin=origin)
            name = canonical(module.project().get("name") or module.name)
            if not _NAME.fullmatch(name):
                raise UsageError(f'"{name}" cannot name a module. Use letters, digits, - and _.')
            build_for(module)
            place = root.relative_to(new) if root.is_relative_to(new) else root
            (new / RECORD).write_bytes(dumps(Record(origin, str(place))))
            if (home / name).exists():
                os.replace(home / name, Path(scratch, "old"))
            os.replace(new, home / name)
    except OSError as error:
        raise UsageError(f"Cannot install into {home}: {error}. Set ENVYARD_HOME to move it.") from None
    return replace(module, name=name, root=str(home / name / place))


def uninstall(name: str) -> None:
    """Remove an installed module. An editable one's folder is the user's, and stays."""
    if canonical(name) not in recorded_names():
        if _NAME.fullmatch(canonical(name)) and (other := find_named(name)):
            raise UsageError(f"{other.name} is in {other.root}, and `envyard install` did not put it there.")
        raise UsageError.unknown("installed module", name, recorded_names())
    shutil.rmtree(modules_dir() / canonical(name))


def _fetch(source: str, into: Path) -> tuple[Path, str]:
    """Fetch a module, and give its folder and the exact name of its source."""
    path = Path(source).expanduser()
    if repository := git.parse(source):
        folder, commit = git.check_out(repository, into)
        return folder, repository.at(commit)
    if re.match(r"https?://", source):
        return _unpack(source, into)[0], re.sub(r"(?<=://)[^/]*@|\?.*", "", source)
    if source.endswith((".whl", ".tar.gz")) and path.is_file():
        checksum = hashlib.sha256(path.read_bytes()).hexdigest()
        return _unpack(str(path.resolve()), into)[0], f"{path.name}#sha256={checksum}"
    if _LOOKS_LIKE_A_PATH.search(source) or _is_on_disk(source) or _is_ours(source):
        root = Path(find(path.resolve() if at(path, "path") else source).root)
        return root, f"{root} {EDITABLE}"
    if SLUG.fullmatch(source):
        return into / folder_name(source), download(source, into / folder_name(source))
    return _unpack(_checked_requirement(source), into)


def _is_on_disk(source: str) -> bool:
    """Tell whether a source is a local path, and so must never be sought on the hub or the registry."""
    return os.path.lexists(os.path.expanduser(source))


def _is_ours(name: str) -> bool:
    """Whether the name is of a module on this machine. A registry's package of that name is a stranger's."""
    module = find_named(name, installed=False) if _NAME.fullmatch(canonical(name)) else None
    origin = module and module.origin
    if not origin or origin.endswith(EDITABLE):
        return module is not None
    if not canonical(origin).startswith(f"{canonical(name)}=="):
        raise UsageError(f"{name} is installed already, from {origin}. To replace it, name a source.")
    return False


def _checked_requirement(source: str) -> str:
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        Requirement(source)
    except InvalidRequirement:
        raise UsageError(
            f'"{source}" is not a folder or a wheel that exists, a git URL, OWNER/NAME or a name on PyPI.'
        ) from None
    if split_requirement(source)[0] == "envyard":
        raise UsageError("envyard is not a module, and is not on PyPI.")
    return source


def _unpack(wanted: str, into: Path) -> tuple[Path, str]:
    """Unpack one distribution without its requirements, which may name envyard and other modules."""
    files = into / ".files"
    flags = ("--quiet", "--no-deps", "--no-sources", "--link-mode=copy", "--python", sys.executable)
    failure = f"{wanted} could not be installed"
    run_uv(failure, into, "pip", "install", *flags, "--target", str(files), "--", wanted)
    found = _distribution_in(files)
    if found is None:
        raise UsageError(f"{wanted} names nothing to install on this machine.")
    folder, pin = into / re.sub(r"\W", "_", found.name.lower()), f"{found.name}=={found.version}"
    return files.rename(folder), pin


def _distribution_in(folder: Path) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(path=[str(folder)])), None)
