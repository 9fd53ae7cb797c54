"""A run folder. Lines are only ever appended, so a run survives being killed at any instant."""

import io
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import msgspec

from envyard.core.transcript import written_out
from envyard.core.types import Rollout
from envyard.runs.attachments import Images, put_files_aside, put_files_back
from envyard.runs.metadata import FORMAT_VERSION, Metadata
from envyard.runs.secrets import Secrets
from envyard.util.errors import UsageError
from envyard.util.files import atomically, read_stored, writing_to
from envyard.util.messages import text_of

if TYPE_CHECKING:
    from filelock import BaseFileLock

METADATA, RESULTS = "metadata.json", "results.jsonl"
_LOCK, _SPARE = ".lock", ".replacement"


_decode = msgspec.json.Decoder(Rollout).decode


class Line(NamedTuple):
    start: int
    end: int
    scored: bool


Key = tuple[int, int]  # a task's number, and a rollout's index
Index = dict[Key, Line]
"""The last line for each rollout. A redone one has an earlier line too, until `tidy`."""


def read_metadata(path: Path) -> Metadata:
    if not os.path.exists(path / METADATA):
        raise UsageError(f"{path} is not a run folder: it has no {METADATA}.")
    return read_stored(path / METADATA, Metadata, FORMAT_VERSION)


def is_well_formed(rollout: Rollout) -> bool:
    """Whether its messages and tools have the shapes that every reader of a run relies on."""
    try:
        for message in chain(written_out(rollout), (call.reply for call in rollout.helper_calls or ())):
            text_of(message)
            shape = message["role"], [call["function"] for call in message.get("tool_calls") or ()]
            if not isinstance(shape[0], str) or not all("name" in each.keys() for each in shape[1]):  # noqa: SIM118
                return False
        tools = chain(rollout.tool_defs, *(turn.tools or () for turn in rollout.turns))
        are_named = all(isinstance(tool.get("name", ""), str) for tool in tools)
        return are_named and all(map(is_well_formed, rollout.attempts or ()))
    except (LookupError, TypeError, ValueError, AttributeError):
        return False


def _open_results(path: Path) -> BinaryIO:
    try:
        return open(path / RESULTS, "rb")
    except FileNotFoundError:
        return io.BytesIO()
    except OSError as error:
        raise UsageError(f"{path / RESULTS} cannot be read: {error.strerror}.") from None


def check_unused(path: Path) -> None:
    """Refuse a folder that a new run must not, or cannot, be written to."""
    with writing_to(path):
        if (path / METADATA).exists():
            raise UsageError(f"{path} already holds a run. Go on with --resume, or choose another folder.")
        if path.is_dir() and {entry.name for entry in path.iterdir()} - {_LOCK, _SPARE}:
            raise UsageError(f"{path} is not empty. Choose a new folder for the run.")
        nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise UsageError(f"Cannot write the run to {path}: {nearest} is not a writable folder.")


def lock_folder(path: Path, doing: str) -> "BaseFileLock":
    """Make the folder, and be its one writer until the lock is released."""
    from filelock import FileLock, Timeout

    lock = FileLock(path / _LOCK, blocking=False, thread_local=False)
    with writing_to(path):
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UsageError(f"Another process is {doing} in {path}. Wait for it, or end it.") from None
    return lock


class RunFolder:
    """The one writer of a run, from construction until `close`."""

    def __init__(self, path: Path, new: bool) -> None:
        self.path = path
        self._secrets, self._images = Secrets(), Images(path)
        self._results: Any = None
        self._size = 0
        self._untidy, self._is_new = False, new
        self._old: Index = {}  # the lines that a new one may replace
        self._lock = lock_folder(path, "writing the run")
        if new:
            try:
                check_unused(path)
            except UsageError:
                self._lock.release()
                raise

    def index(self) -> Index:
        index: Index = {}
        lines = 0
        for start, line, rollout in self._scan():
            lines += 1
            self._untidy |= not line.endswith(b"\n")
            if rollout:
                key = rollout.example_id, rollout.rollout_index
                index[key] = Line(start, start + len(line), scored=not rollout.error)
        self._untidy |= lines > len(index)
        self._old = index
        return index

    def _scan(self) -> Iterator[tuple[int, bytes, Rollout | None]]:
        """Read each line with its offset, and its rollout if it holds one."""
        start = 0
        with _open_results(self.path) as file:
            for line in file:
                try:
                    rollout = _decode(line)
                except (ValueError, RecursionError):
                    rollout = None
                has_ended = rollout is not None and (rollout.reward is not None or rollout.error)
                yield start, line, rollout if rollout and has_ended and is_well_formed(rollout) else None
                start += len(line)

    def read(self, lines: Iterable[Line]) -> Iterator[Rollout]:
        with _open_results(self.path) as file:
            for line in lines:
                file.seek(line.start)
                rollout = _decode(self._images.put_back(file.read(line.end - line.start)))
                yield put_files_back(rollout, self.path)

    def append(self, rollouts: list[Rollout]) -> None:
        """Write all of the rollouts or, if the disk is full, none."""
        secrets = self._secrets
        lines = b"".join([secrets.dumps(put_files_aside(r, self.path, secrets)) + b"\n" for r in rollouts])
        self._write(self._images.put_aside(lines))
        if self._old:
            self._untidy |= any((each.example_id, each.rollout_index) in self._old for each in rollouts)

    def _write(self, data: bytes) -> None:
        try:
            results = self._results or self._open()
            written = results.write(data)
            while written < len(data):
                written += results.write(data[written:])
        except OSError:
            with writing_to(self.path / RESULTS):
                if self._results:
                    self._results.truncate(self._size)
                raise
        self._size += written

    def _open(self) -> Any:
        results = open(self.path / RESULTS, "ab+", buffering=0)  # noqa: SIM115 - closed by `tidy`
        self._size = results.seek(0, os.SEEK_END)
        if self._size and (results.seek(-1, os.SEEK_END), results.read(1))[1] != b"\n":
            self._size += results.write(b"\n")  # fence off a torn line
        self._results = results
        return results

    def begin(self, run: Metadata, secrets: Secrets) -> None:
        """Mark the run as being written. `secrets` are kept out of all that follows."""
        if not self._is_new:
            self._check_room(run.rollouts_per_example if run.has_group_rewards else 1)
        self._secrets, run.summary = secrets, None
        self._write_metadata(run)
        with writing_to(self.path / RESULTS):
            open(self.path / RESULTS, "ab").close()

    def _check_room(self, together: int) -> None:
        """Refuse a disk that is still full, before a reply is paid for or the summary is erased."""
        longest = max((line.end - line.start for line in self._old.values()), default=0)
        room = min(max(2 * together * longest, 2**14), 2**26)
        self._write(b" " * (room - 1) + b"\n")
        self._size = self._results.truncate(self._size - room)

    def finish(self, run: Metadata) -> None:
        self.tidy()
        self._write_metadata(run)

    def _write_metadata(self, run: Metadata) -> None:
        self._replace(METADATA, [msgspec.json.format(self._secrets.dumps(run)), b"\n"])

    def tidy(self) -> None:
        """Leave exactly one line for each rollout. Lines that cannot be read are set aside, not lost."""
        if self._results:
            with writing_to(self.path / RESULTS), self._results as results:
                self._results = None
                os.fsync(results.fileno())
        if self._untidy:
            self._replace(RESULTS, self._current_lines({line.start for line in self.index().values()}))
            self._untidy = False

    def _current_lines(self, starts: set[int]) -> Iterator[bytes]:
        for start, line, rollout in self._scan():
            if start in starts:
                yield line.rstrip() + b"\n"
            elif rollout is None and line.strip():
                with open(self.path / "unreadable.txt", "ab") as aside:
                    aside.write(line.rstrip() + b"\n")

    def _replace(self, name: str, content: Iterable[bytes]) -> None:
        with atomically(self.path / name, self.path / _SPARE) as spare, open(spare, "wb") as file:
            file.writelines(content)

    def close(self) -> None:
        if self._results:
            self._results.close()
        self._lock.release()
