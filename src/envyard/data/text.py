"""A task file's bytes as text."""

import gzip
import json
import re
import warnings
import zlib
from io import BytesIO, TextIOWrapper
from pathlib import Path

from envyard.util.errors import UsageError

MAX_BYTES = 256 * 2**20

_UTF8_LETTER = re.compile(rb"[\xc2-\xd1][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
_FENCE = re.compile(r"\s*```\w*\n")


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError(
            f"{path} holds {size / 2**20:,.0f} MB, and the limit is {MAX_BYTES // 2**20} MB. "
            "Split it, or save it as Parquet."
        )


def _unzipped(path: Path) -> bytes:
    try:
        with gzip.open(path) as file:
            data = file.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is not a whole gzip file: {error}.") from None
    check_size(path, len(data))
    return data


def read_text(path: Path, encoding: str | None) -> str:
    """Read a text file, with `\\n` for every line end and no Markdown fence around it."""
    check_size(path, path.stat().st_size)
    data = _unzipped(path) if path.suffix.lower() == ".gz" else path.read_bytes()
    # No statistical detector is used: charset-normalizer garbles some valid UTF-8, and chardet short French.
    guess = encoding or json.detect_encoding(data)  # UTF-8, -16 or -32, with or without a byte-order mark
    try:
        text = TextIOWrapper(BytesIO(data), guess).read()
    except LookupError:
        raise UsageError(f'There is no encoding "{encoding}".') from None
    except UnicodeError as error:
        text = TextIOWrapper(BytesIO(data), "cp1252", "replace").read()
        hint = """Save it as UTF-8, or name its encoding with -a '{"encoding": "..."}'."""
        # Windows-1252 puts accents among plain letters; other code pages give long runs of high bytes.
        is_another = _UTF8_LETTER.search(data) or re.search("\ufffd|[^\0-\x7f]{4}", text)
        if encoding or guess != "utf-8" or is_another:
            line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
            raise UsageError(f"{path}, line {line}: the text is not valid {guess}. {hint}") from None
        warnings.warn(
            f"{path} is not UTF-8, so it is read as Windows-1252. If that is wrong: {hint}", stacklevel=1
        )
    text = text.removeprefix("\ufeff")
    if (fence := _FENCE.match(text)) and text.rstrip().endswith("```"):
        text = "\n" * fence[0].count("\n") + text.rstrip()[fence.end() : -3]
    return text
