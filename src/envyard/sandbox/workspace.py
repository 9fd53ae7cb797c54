"""A private Linux file system with a lasting shell."""

import asyncio
import errno
import os
import posixpath
import socket
from collections.abc import Iterable, Mapping
from typing import Literal, Self

from envyard.core.errors import InfraError, UsageError
from envyard.core.system import irreversible
from envyard.sandbox.archives import only_inside, packed
from envyard.sandbox.box import Box, Settings, quote
from envyard.sandbox.container_box import ContainerBox
from envyard.sandbox.images import engine
from envyard.sandbox.overlay_box import OverlayBox
from envyard.sandbox.shell import Completed, Shell, copying

Files = Mapping[str, str | bytes] | str | os.PathLike[str]
_BOXES = {"bubblewrap": OverlayBox, "container": ContainerBox}
_VARIABLES = {"HOME": "/root", "LANG": "C.UTF-8", "TERM": "dumb", "PAGER": "cat", "USER": "root"}


class Workspace:
    """Has no network, and none of the user's files or variables, unless it is given them.

    `files` are put into its work folder. Without an `image`, a name or a Dockerfile's folder, it has the
    machine's programs and this Python. `visible` are paths of the host that it may read. With a `workdir`
    of None, the shell starts in the image's own. docs/workspaces.md has the limits.

    >>> async with ey.Workspace(files={"a.txt": "one"}) as box:
    ...     (await box.run("cat a.txt")).stdout
    'one'
    """

    def __init__(
        self,
        files: Files | None = None,
        *,
        image: str | os.PathLike[str] | None = None,
        workdir: str | None = "/app",
        env: Mapping[str, str] | None = None,
        visible: Iterable[str | os.PathLike[str]] = (),
        network: bool = False,
        memory_mb: int = 2048,
        disk_mb: int = 1024,
        processes: int = 512,
        max_output: int = 2**18,
        backend: Literal["bubblewrap", "container"] | None = None,
    ) -> None:
        for name, value in {"memory_mb": memory_mb, "disk_mb": disk_mb, "processes": processes}.items():
            if type(value) is not int or value < 1:
                raise UsageError(f"A workspace's {name} must be a whole number above 0, but is {value!r}.")
        if backend not in (None, *_BOXES):
            raise UsageError.unknown("backend", str(backend), _BOXES)
        paths = [os.path.abspath(path) for path in visible]
        if missing := [path for path in paths if not os.path.exists(path)]:
            raise UsageError(f"The workspace was to see {missing[0]}, which does not exist.")
        self._settings = Settings(
            (image and os.fspath(image)) or None, network, memory_mb, disk_mb, processes, paths
        )
        self._files, self._workdir, self._env = files, workdir, dict(env or {})
        self._backend, self._max_output = backend, max_output
        self._open: Box | None = None
        self._turn = asyncio.Lock()

    @property
    def _box(self) -> Box:
        if self._open is None:
            raise InfraError("The workspace is not open. Use `async with`, or await its start().")
        irreversible.count += 1
        return self._open

    @property
    def limits(self) -> set[str]:
        """Those of "time", "output", "memory", "disk" and "processes" that hold for it as a whole."""
        return self._box.limits

    @property
    def workdir(self) -> str:
        """Where the shell starts, and what a relative path is relative to."""
        return self._workdir or self._box.workdir

    async def start(self) -> Self:
        """Raises `UsageError`, with the cure, if this machine cannot make one."""
        try:
            await self._start_box()
            await self._box.do(f"[[ -d {quote(self.workdir)} ]] || mkdir -p {quote(self.workdir)}")
            if self._files is not None:
                await self.put(self._files)
            await self._start_shell()
        except BaseException as error:
            await self.close()
            if isinstance(error, OSError):
                raise InfraError(f"The workspace could not start: {error}") from error
            raise
        return self

    async def _start_shell(self) -> None:
        variables = _VARIABLES | self._box.variables | self._env
        self._shell = Shell(self._box, self.workdir, variables, self._max_output)
        await self._shell.start()

    async def restart(self) -> None:
        """End every process, and start a new shell. The files stay."""
        await self._box.do("kill -KILL -1; wait")
        await self._start_shell()

    async def _listen(self) -> socket.socket:
        return await self._box.listen()

    async def _start_box(self) -> None:
        self._open = _BOXES[self._backend or "bubblewrap"](self._settings)
        try:
            await self._box.start()
        except UsageError as error:
            if self._backend or "bubblewrap" not in str(error):
                raise
            await self.close()
            try:
                engine()
                self._open = ContainerBox(self._settings)
                await self._box.start()
            except UsageError as other:
                raise UsageError(f"{error} A container cannot stand in: {other}") from None

    async def run(self, command: str, stdin: str | bytes | None = None, timeout: float = 60) -> Completed:
        """Run it in the shell, after any other. A time-out kills the command, and keeps the shell."""
        async with self._turn:
            assert self._box
            return await self._shell.run(command, None if stdin is None else _as_bytes(stdin), timeout)

    async def write(self, path: str | os.PathLike[str], content: str | bytes) -> None:
        """Write a file, and make its folders. Links are followed only inside the workspace."""
        data = _as_bytes(content)
        await self._transfer(path, copying(len(data), self._absolute(path)), data)

    async def read(self, path: str | os.PathLike[str]) -> bytes:
        """A file's content. Raises `FileNotFoundError` and its like, as `open` does."""
        file, most = quote(self._absolute(path)), self._settings.disk_mb * 2**20
        refuse = f"if [[ -e {file} && ! -f {file} ]]; then ! echo Is a directory, or no plain file"
        data = await self._transfer(path, f"{refuse}; else head -c {most + 1} < {file}; fi")
        if len(data) > most:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), os.fspath(path))
        return data

    async def put(self, files: Files, folder: str = ".") -> None:
        """Copy in a folder of the host's, or files by name. A link stays a link."""
        if not isinstance(files, Mapping) and not os.path.isdir(files):
            raise UsageError(f"The workspace's files were to come from {files}, which is no folder.")
        given = {n: _as_bytes(each) for n, each in files.items()} if isinstance(files, Mapping) else files
        await self._unpack(packed(given, self._absolute(folder)), folder, "--no-same-owner")

    async def copy_from(self, other: "Workspace", path: str) -> None:
        """Replace a file or a folder with the other workspace's. That can put nothing anywhere else."""
        path = self._absolute(path)
        if path == "/":
            raise UsageError("A workspace's whole file system cannot be copied.")
        _, archive = await other._box.do(f"tar -c --numeric-owner -C / -- {quote(path[1:])} 2>/dev/null")
        await self._box.do(
            f"p={quote(path)}; " + 'if [[ -d $p ]]; then rm -rf "$p"/{*,.[!.]*,..?*}; else rm -f "$p"; fi'
        )
        await self._unpack(
            only_inside(archive, path[1:], self._settings.disk_mb * 2**20), path, "--numeric-owner"
        )

    async def _unpack(self, archive: bytes, name: str, options: str = "") -> None:
        line = f"head -c {len(archive)} | {{ tar -x {options} -C /; code=$?; cat > /dev/null; exit $code; }}"
        await self._transfer(name, line, archive)

    async def _transfer(self, path: str | os.PathLike[str], line: str, data: bytes = b"") -> bytes:
        code, said = await self._box.do(line, data)
        if not code:
            return said
        text = said[-1000:].decode(errors="replace")
        number = next((n for n in errno.errorcode if os.strerror(n) in text), errno.EIO)
        raise OSError(number, text.strip() if number == errno.EIO else os.strerror(number), os.fspath(path))

    def _absolute(self, path: str | os.PathLike[str]) -> str:
        return posixpath.normpath(posixpath.join(self.workdir, path))

    async def close(self) -> None:
        """End its processes, and drop its files."""
        box, self._open = self._open, None
        if box:
            box.close()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="backslashreplace") if isinstance(content, str) else bytes(content)
