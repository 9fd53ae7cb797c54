"""Writing a file so that a crash leaves the old one or the new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomically(path: Path, spare: Path | None = None) -> Iterator[Path]:
    """Gives a spare file to write. If the block ends well, that goes to disk and takes `path`'s place."""
    spare = spare or path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield spare
        with open(spare, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(spare, path)
    finally:
        spare.unlink(missing_ok=True)
