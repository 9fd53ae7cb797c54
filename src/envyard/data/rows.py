"""From a file's records to dataset rows: the whole task as the question, and the gold answer alone."""

import re
from collections.abc import Iterable, Iterator
from string import Formatter
from typing import Any

from envyard.data.columns import Layout, Record, column_error, fold
from envyard.data.keys import read_keys
from envyard.data.objects import accepted_in, passage_in, with_numbers
from envyard.data.options import (
    LETTERS,
    Choice,
    lettered,
    options_in,
    positions_in,
    read_options,
    read_scored,
    shuffled,
)
from envyard.data.values import (
    after_hashes,
    as_passage,
    as_text,
    holds_objects,
    is_number,
    last_box,
    required_text,
)
from envyard.util.errors import UsageError
from envyard.util.messages import tools_in

Row = dict[str, Any]

_IN_WORDS = {"cause": "What was the cause of this?", "effect": "What happened as a result?"}  # as COPA asks
_UNANSWERABLE = "unanswerable"
_DEFINED = re.compile(r"^def (\w+)\(", re.MULTILINE)


class RowMaker:
    """Makes the rows of one file. `used` has the columns that they were made of, by role."""

    def __init__(
        self, layout: Layout, template: str | None, answer_format: str | None, keep_boxed: bool
    ) -> None:
        self._layout, self._template = layout, template
        self._format, self._keep_boxed = answer_format, keep_boxed
        self.cuts_solutions = False
        self._answers = layout.answers[0] if layout.answers else []
        self.used: dict[str, dict[str, None]] = {
            role: {} for role in ("question", "options", "answer", "tag")
        }

    def rows(self, records: Iterable[Record]) -> Iterator[Row]:
        layout = self._layout
        keyed: dict[int, Choice] = {}
        if layout.options and not layout.scored:
            records = list(records)  # what a key means is settled by the whole file
            if found := read_keys(layout, records, self._format):
                self._answers, keyed = [found[0]], found[1]
                self._use("options", *layout.options)
                self._use("answer", *self._answers)
        if len(self._answers) > 1 and not layout.scored:
            problem = "more than one column could be the answer"
            raise column_error(layout.where, "answer", problem, self._answers)
        if given_away := set(self._answers[:1]) & set(layout.fields.values()):
            raise UsageError(f'The template shows the model "{given_away.pop()}", which is the answer.')
        for number, record in enumerate(records):
            yield self._row(record, keyed.get(number) or self._unordered_choice(record))

    def _row(self, record: Record, choice: Choice | None) -> Row:
        where, values = record
        column = (self._layout.question or ["template"])[0]
        messages = values.get(column)
        if isinstance(messages, list) and messages and all(map(_is_message, messages)):
            prompt = [{**m, "content": required_text(m["content"], column, where)} for m in messages]
            prompt[-1]["content"], answer = self._pose(prompt[-1]["content"], record, choice)
            row: Row = {"prompt": prompt, "answer": answer}
        else:
            asked = self._fill(record, choice) if self._template else self._as_a_call(record) or messages
            question, answer = self._pose(required_text(asked, column, where), record, choice)
            row = {"question": question, "answer": answer}
        if any(values[other] != values[column] for other in self._layout.question[1:]):
            problem = "more than one column could be the question"
            raise column_error(self._layout.where, "question", problem, self._layout.question)
        for name in self._layout.extras["tools"]:
            if tools := tools_in(with_numbers(values[name])):
                row["tools"] = tools
                self._use("question", name)
        for name in self._layout.tag:
            row["task"] = as_text(values[name], name, where) or "none"
            self._use("tag", name)
        return row

    def _pose(self, asked: str, record: Record, choice: Choice | None) -> tuple[str, str | list[str]]:
        """The question with all that belongs to it, and its answer."""
        layout = self._layout
        before = self._passages(layout.before, record, asked)
        asked = _IN_WORDS.get(asked, asked) if before else asked
        before += self._material(record, asked)
        self._use("question", *layout.question, *layout.fields.values())
        after = self._passages(layout.after, record, asked)
        own = [] if any(_repeats(text, asked) for text in after) else [asked]
        if layout.extras["unanswerable"]:
            after.append(f'If the text does not tell, answer "{_UNANSWERABLE}".')
        question = "\n\n".join([*before, *own, *after])
        if choice is None:
            return question, self._gold(record)
        listed = options_in(question)
        if sorted(text.strip("()") for text in choice.texts) == LETTERS[: len(listed)]:  # only the labels
            answers = [choice.texts[at] for at in choice.right]
        elif (shown := positions_in(listed, choice.texts)) is not None:
            answers = [LETTERS[shown[at]] for at in choice.right]
        elif self._template:
            answers = [choice.texts[at] for at in choice.right]
            choice = choice._replace(written=None)
        else:
            question += "\n\n" + lettered(choice.texts)
            answers, choice = [LETTERS[at] for at in choice.right], choice._replace(written=None)
        return question, choice.written or (", ".join(answers) if choice.needs_all else answers)

    def _passages(self, columns: list[str], record: Record, asked: str) -> list[str]:
        where, values = record
        # An object is read here only if no column of the form outer.inner reads it.
        whole = [n for n in columns if not any(other.startswith(f"{n}.") for other in columns)]
        texts = {
            n: passage_in(values[n], n, where) for n in columns if n in whole or not holds_objects(values[n])
        }
        self._use("question", *texts)
        return [text for text in dict.fromkeys(texts.values()) if text and not _repeats(asked, text)]

    def _material(self, record: Record, asked: str) -> list[str]:
        """What the question points at."""
        (where, values), layout = record, self._layout
        for name in layout.extras["media"]:
            if values[name] not in (None, "", [], False):
                raise UsageError(
                    f'{where}: the task needs its "{name}", which cannot be shown as text. Remove such rows; '
                    """or if it does not, build the question with -a '{"template": "..."}'."""
                )
        needed = [name for name in layout.extras["material"] if _points_at(asked, name)]
        return self._passages(needed, record, asked)

    def _as_a_call(self, record: Record) -> str | None:
        """The question in words, where a row has code, its input and its output."""
        (where, values), layout = record, self._layout
        columns = [*layout.extras["material"], *layout.question, *self._answers]
        if list(map(fold, columns)) != ["code", "input", "output"]:
            return None
        self._use("question", columns[0])
        code, given = (as_text(values[name], name, where) for name in columns[:2])
        if not (defined := _DEFINED.findall(code)):
            return f"{code}\n\nWhat does this give for the following input?\n\n{given}"
        return f"{code}\n\nWhat does `{defined[-1]}({given})` return? Give a Python literal."

    def _fill(self, record: Record, choice: Choice | None) -> str:
        (where, values), layout = record, self._layout
        parts = []
        for literal, name, _, _ in Formatter().parse(self._template or ""):
            parts.append(literal)
            if name is None:
                continue
            value = values[column := layout.fields[name]]
            if index := re.search(r"\[(\d+)\]$", name):
                value = dict(enumerate(value)).get(int(index[1])) if isinstance(value, list) else None
            elif choice and [column] in (layout.options, layout.scored):
                value = lettered(choice.texts)
            parts.append(as_passage(value, column, where))
        return "".join(parts)

    def _gold(self, record: Record) -> str | list[str]:
        (where, values), extras = record, self._layout.extras
        self._use("answer", self._answers[0], *extras["aliases"], *extras["unanswerable"])
        if any(as_text(values[name], name, where) == "true" for name in extras["unanswerable"]):
            return _UNANSWERABLE
        gold = self._own_gold(record)
        own = [gold] if isinstance(gold, str) else gold
        others = [text for name in extras["aliases"] for text in accepted_in(values[name], name, where)]
        return gold if set(others) <= set(own) else list(dict.fromkeys(own + others))

    def _own_gold(self, record: Record) -> str | list[str]:
        (where, values), column = record, self._answers[0]
        value = values[column]
        if holds_objects(value):
            return accepted_in(value, column, where) or required_text(None, column, where)
        if isinstance(value, list):
            if len(value) > 1 and all(map(is_number, value)) and "answers" not in column.lower():
                raise UsageError(
                    f'{where}: "{column}" must be text or a number, but is a list of numbers. If the list is '
                    'the answer, write it as text. If each is accepted, name the column "answers".'
                )
            return [required_text(each, column, where) for each in value or [None]]
        text = required_text(value, column, where)
        if self._format != "text" and (
            end := after_hashes(text) or (not self._keep_boxed and last_box(text))
        ):
            self.cuts_solutions = True
            return end
        return text

    def _unordered_choice(self, record: Record) -> Choice | None:
        """Build the options and the key of a row that keeps right and wrong options apart."""
        (where, values), layout = record, self._layout
        if layout.scored and (values[layout.scored[0]] or not self._answers):
            right, wrong = read_scored(values[layout.scored[0]], layout.scored[0], where)
            self._use("answer", *layout.scored)
        elif wrong := [text for name in layout.wrong for text in _wrong_options(values[name], name, where)]:
            right = [gold] if isinstance(gold := self._gold(record), str) else gold
        else:
            return None
        self._use("options", *layout.scored, *layout.wrong)
        asking = (
            name for name in (*layout.question, *layout.fields.values()) if not holds_objects(values[name])
        )
        texts = shuffled(right + wrong, [as_passage(values[name], name, where) for name in asking])
        return Choice(texts, [texts.index(text) for text in right], needs_all=len(right) == 1)

    def _use(self, role: str, *columns: str) -> None:
        for column in columns:
            self.used[role][column] = None


def _points_at(question: str, column: str) -> bool:
    name = re.escape(fold(column))
    pattern = (
        rf"\b(this|these|following|given|above) (\w+ )?{name}s?\b|\b{name}s? (above|below|given|provided)\b"
    )
    # A question of several lines may hold it itself.
    return bool(re.search(pattern, question, re.IGNORECASE)) and "\n" not in question


def _wrong_options(value: Any, column: str, where: str) -> list[str]:
    holds_several = isinstance(value, list) or column.lower().endswith("s")
    return read_options(value if holds_several else [value], column, where).texts


def _repeats(whole: str, part: str) -> bool:
    """A single word may stand in both by chance."""
    return part == whole or (" " in part and part in whole)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str) and "content" in value
