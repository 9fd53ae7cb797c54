"""The tar archives in which files go into a workspace."""

import io
import os
import posixpath
import tarfile
from collections.abc import Mapping
from contextlib import suppress


def packed(files: Mapping[str, bytes] | str | os.PathLike[str], folder: str) -> bytes:
    """Files by name, or a folder of the host's, to be unpacked at the root so that they land in `folder`."""
    result = io.BytesIO()
    with tarfile.open(fileobj=result, mode="w") as archive:
        if isinstance(files, Mapping):
            for name, content in files.items():
                entry = tarfile.TarInfo(posixpath.normpath(posixpath.join(folder, name)).lstrip("/"))
                entry.size, entry.mtime = len(content), 1_700_000_000
                archive.addfile(entry, io.BytesIO(content))
        else:
            archive.add(os.path.realpath(files), folder.lstrip("/") or ".")
    return result.getvalue()


def only_inside(archive: bytes, top: str, most_bytes: int) -> bytes:
    """What is at `top`, or below it by folders alone. A model may have replaced the tar that wrote it."""
    result, kept = io.BytesIO(), dict[str, tarfile.TarInfo]()
    with (
        tarfile.open(fileobj=result, mode="w") as clean,
        suppress(tarfile.TarError, ValueError, RecursionError),
        tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as given,
    ):
        for entry in given:
            parent, target = kept.get(posixpath.dirname(entry.name)), kept.get(entry.linkname)
            is_new = entry.name == posixpath.normpath(entry.name) and entry.name not in kept
            is_plain = (
                entry.isfile()
                or entry.isdir()
                or entry.issym()
                or (entry.islnk() and target and target.isfile())
            )
            if is_new and is_plain and (entry.name == top or (parent and parent.isdir())):
                own = kept[entry.name] = tarfile.TarInfo(entry.name)
                own.type = tarfile.REGTYPE if entry.isfile() else entry.type
                own.mode, own.uid, own.gid = entry.mode & 0o1777, entry.uid % 2**16, entry.gid % 2**16
                own.mtime, own.linkname, own.size = entry.mtime, entry.linkname, entry.size * entry.isfile()
                if result.tell() + own.size > most_bytes:
                    break
                clean.addfile(own, io.BytesIO(given.extractfile(entry).read()) if own.size else None)  # type: ignore[union-attr]
    return result.getvalue()
