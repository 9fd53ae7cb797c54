"""CSV, TSV and Excel workbooks, as people save them."""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

from envyard.core.errors import UsageError, require, suggest
from envyard.data.columns import Columns, Record
from envyard.data.text import MAX_BYTES, check_size

Rows = Iterator[tuple[str, list[str]]]

_HEADER_WITHIN = 50  # rows
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[^\w\n]*\n', re.IGNORECASE)


def csv_records(path: Path, text: str, columns: Columns) -> Iterator[Record]:
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    if declared := _SEPARATOR_LINE.match(text):
        separators, text = declared[1], "\n" + text[declared.end() :]
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    head = text[: 1 << 16]
    separator = max(separators, key=lambda each: _best_header(_csv_rows(path, head, each, False), columns)[0])
    quoted = True
    if separator == "\t":  # many programs write TSV with no quoting, where a quote is just a character
        try:
            for _ in _csv_rows(path, text, separator):
                pass
        except UsageError:
            quoted = False
    return _records(lambda: _csv_rows(path, text, separator, quoted=quoted), columns)


def _csv_rows(path: Path, text: str, separator: str, strict: bool = True, quoted: bool = True) -> Rows:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict, quoting=quoting
    )
    line = 1
    try:
        for row in reader:
            yield f"{path}, line {line}", [cell.strip() for cell in row]
            line = reader.line_num + 1
    except csv.Error:
        raise UsageError(
            f'{path}, line {line}: a quote is left open or out of place. Within quotes, write " as "".'
        ) from None


def xlsx_records(path: Path, columns: Columns, sheet: str | None) -> Iterator[Record]:
    openpyxl = require("openpyxl", "data")
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(part.file_size for part in archive.infolist()))
        with (
            open(path, "rb") as file,
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
        ):
            sheets = {each.title: each for each in book.worksheets}
            if sheet is not None and sheet not in sheets:
                raise UsageError(f'{path} has no sheet "{sheet}". {suggest(sheet, sheets)}')
            found = [n for n in sheets if _best_header(_sheet_rows(path, sheets[n]), columns)[0][0] == 2]
            if sheet is None and len(found) > 1:
                raise UsageError(
                    f"{path} has tasks on several sheets ({', '.join(found)}). "
                    """Name one with -a '{"subset": "..."}'."""
                )
            chosen = sheets[sheet or (found or list(sheets))[0]]
            yield from _records(lambda: _sheet_rows(path, chosen), columns)
    except UsageError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML readers raise
        raise UsageError(
            f"{path} is not a readable Excel workbook ({error}). Save it again as .xlsx."
        ) from None


def _sheet_rows(path: Path, sheet: Any) -> Rows:
    sheet.reset_dimensions()  # some writers record a wrong size
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield f'{path}, sheet "{sheet.title}", row {number}', [_shown(cell).strip() for cell in cells]


def _shown(cell: Any) -> str:
    """A cell as Excel shows it, for the formats that change what an answer means."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    if cell.number_format.endswith("%"):
        return f"{value * 100:.15g}%"
    if re.fullmatch("0+", cell.number_format) and value == int(value):
        return str(int(value)).zfill(len(cell.number_format))
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _best_header(rows: Rows, columns: Columns) -> tuple[tuple[int, int], int]:
    """How good the likeliest header is, and its position. There may be titles above it."""
    best = (0, 0), 0
    with suppress(UsageError):
        for position, (_, cells) in enumerate(islice(rows, _HEADER_WITHIN)):
            merit = columns.found_in(cells), min(2, sum(map(bool, cells)))
            if merit > best[0]:
                best = merit, position
    return best


def _records(read: Callable[[], Rows], columns: Columns) -> Iterator[Record]:
    merit, position = _best_header(read(), columns)
    rows = islice(read(), position, None)
    where, header = next(rows, ("", []))
    if not any(merit):
        for _ in rows:  # raises, if the header was unreadable and not absent
            pass
        return
    question, answer = (header.index(name) for name in columns.choose(header, where))
    width = max(position for position, name in enumerate(header) if name) + 1
    for where, cells in rows:
        if any(cells[width:]):
            raise UsageError(
                f"{where}: there are values beyond the header's {width} columns. "
                "Name the extra columns, or put quotes around a text that holds the separator."
            )
        cells += [""] * (width - len(cells))
        if any(cells) and cells[:width] != header[:width]:  # joined files repeat their header
            yield where, cells[question], cells[answer]
