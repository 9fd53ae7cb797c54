"""Questions and answers from a file or a hub dataset, as dataset rows."""

import math
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from envyard.core.errors import UsageError
from envyard.data.arrow import hub_records, parquet_records
from envyard.data.columns import Columns, Record
from envyard.data.json_files import json_records
from envyard.data.tables import csv_records, xlsx_records
from envyard.data.text import read_text

MAX_FIELD = 1_000_000  # characters

_JSON, _TABLE, _EXCEL = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv", ".txt"), (".xlsx", ".xlsm")
_SUFFIXES = (*_JSON, *_TABLE, *_EXCEL, ".parquet")


def read_tasks(
    source: str | os.PathLike[str],
    *,
    question_column: str | None = None,
    answer_column: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
) -> Iterator[dict[str, Any]]:
    """Rows with `question` (or `prompt`, for chat messages) and `answer`, one at a time.

    `source` is a JSONL, JSON, CSV, TSV, Parquet or xlsx file, or a Hugging Face dataset. `subset` is a
    workbook's sheet or a dataset's configuration. An answer is text; from a column named "answers",
    it may be a list of accepted texts.
    """
    if not isinstance(source, str | os.PathLike) or not source:
        raise UsageError(f"The path must be a file's name or a dataset's id, but is {source!r}.")
    columns = Columns(question_column, answer_column)
    empty = True
    try:
        for where, question, answer in _records(os.fspath(source), columns, subset, split, encoding):
            empty = False
            if isinstance(answer, list) and answer and str(columns.answer).lower().startswith("answers"):
                answer = [_text(each, columns.answer, where) for each in answer]
            else:
                answer = _text(answer, columns.answer, where)
            if isinstance(question, list) and question and all(map(_is_message, question)):
                prompt = [{**m, "content": _text(m["content"], columns.question, where)} for m in question]
                yield {"prompt": prompt, "answer": answer}
            else:
                yield {"question": _text(question, columns.question, where), "answer": answer}
    except OSError as error:
        raise UsageError(f"{source} cannot be read: {error.strerror or error}.") from None
    if empty:
        raise UsageError(f"{source} has no tasks: it is empty, or has only a header.")


def _records(
    source: str, columns: Columns, subset: str | None, split: str | None, encoding: str | None
) -> Iterator[Record]:
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    is_id = suffix not in _SUFFIXES and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not path.exists()
    if is_id or path.is_dir():
        return hub_records(source, columns, subset, split)
    if not path.is_file():
        raise UsageError(f"There is no file {path.absolute()}.")
    if suffix == ".parquet":
        return parquet_records(path, columns)
    if suffix in _EXCEL:
        return xlsx_records(path, columns, subset)
    if suffix in _JSON:
        return json_records(path, read_text(path, encoding), columns)
    if suffix in _TABLE:
        return csv_records(path, read_text(path, encoding), columns)
    raise UsageError(f"{path}: this kind of file cannot be read. Save it as one of {', '.join(_SUFFIXES)}.")


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str) and "content" in value


def _text(value: Any, column: str | None, where: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise UsageError(f'{where}: "{column}" must be text or a number, but is a {type(value).__name__}.')
    if isinstance(value, bool):
        value = str(value).lower()
    elif isinstance(value, float):  # a column of whole numbers turns to floats once one is missing
        value = None if math.isnan(value) else repr(value).removesuffix(".0")
    text = "" if value is None else str(value).strip()
    if not text:
        raise UsageError(f'{where}: "{column}" is missing or empty. Fill it in, or remove the row.')
    if len(text) > MAX_FIELD:
        raise UsageError(f'{where}: "{column}" has {len(text):,} characters, and the limit is {MAX_FIELD:,}.')
    return text if text.isascii() else unicodedata.normalize("NFC", text).replace("\xa0", " ")
