"""A program that thins a flattened image to an overlay's layer, which holds only its differences.

Its arguments are the image's root, and then the layers that will lie under it, from the top. Hard links
would share files more simply, but programs can see those: gzip refuses a file that has one.
"""

import filecmp
import os
import stat
import sys


def _merged(folders: list[str]) -> dict[str, list[str]]:
    """List a stack of folders as an overlay shows it. Each name has its file, or its own stack of folders."""
    found: dict[str, list[str]] = {}
    ended = set()
    for entry in (entry for folder in folders for entry in os.scandir(folder)):
        is_folder = entry.is_dir(follow_symlinks=False)
        is_deleted = stat.S_ISCHR(entry.stat(follow_symlinks=False).st_mode)
        if entry.name not in ended and not is_deleted and (is_folder or entry.name not in found):
            found.setdefault(entry.name, []).append(entry.path)
        if not is_folder:
            ended.add(entry.name)
    return found


def _stamp(found: os.stat_result) -> tuple[int, ...]:
    return found.st_mode, found.st_uid, found.st_gid, found.st_mtime_ns


def thin(folder: str, below: list[str]) -> None:
    """Remove what shows through from below unchanged, and hide what the image does not have."""
    times, shown, names = os.lstat(folder), _merged(below), os.listdir(folder)
    for name in shown.keys() & names:
        path, other = os.path.join(folder, name), shown[name][0]
        own, under = os.lstat(path), os.lstat(other)
        is_alike = _stamp(own) == _stamp(under)
        if stat.S_ISDIR(own.st_mode) and stat.S_ISDIR(under.st_mode):
            thin(path, shown[name])
            if is_alike and not os.listdir(path):
                os.rmdir(path)
        elif is_alike and own.st_nlink == under.st_nlink == 1 and _has_same_content(path, other):
            os.unlink(path)
    for name in shown.keys() - names:
        os.mknod(os.path.join(folder, name), stat.S_IFCHR)
    os.utime(folder, ns=(times.st_atime_ns, times.st_mtime_ns))


def _has_same_content(path: str, other: str) -> bool:
    if os.path.islink(path):
        return os.readlink(path) == os.readlink(other)
    return filecmp.cmp(path, other, shallow=False)


if __name__ == "__main__":
    thin(sys.argv[1], sys.argv[2:])
