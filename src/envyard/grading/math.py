"""Whether a reply's final answer is the gold one. Exact rules decide what they can; sympy gets the rest."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from envyard.core.errors import UsageError
from envyard.core.messages import last_reply
from envyard.core.types import Message
from envyard.grading import symbolic
from envyard.grading.extract import final_answers, unwrap
from envyard.grading.normal import Number, normal_form, read_number, split_unit

MAX_LENGTH = 1000  # characters; a longer answer is right only if it is the gold one to the letter

_ITEM_ENDS = re.compile(r"[(\[{]|[)\]}]|,? (?:or|and) |[,;]")
_NAMED = re.compile(r"([A-Za-z](?:_\w)?(?: ?\+ ?[A-Za-z])*) ?= ?")
_WORDS = re.compile(r"\(?([A-Za-z][A-Za-z ]*)\)?")
_MANY_VALUES = re.compile(r"\\(?:pm|mp|cup|le|ge|in)(?![a-z])|[<>]")
_MATRIX = re.compile(r"\\begin\{([pb]matrix)\} ?((?:(?!\\begin).)*?) ?\\end\{\1\}")
_TOWER = re.compile(r"(?:\^[\s{(]*\d+\s*){3}")


class MathGrade(Struct, frozen=True):
    """`pred` is the answer as the model wrote it, or None if it gave none."""

    correct: bool
    pred: str | None


def grade_math(completion: str | Sequence[Message], gold: Any, *, strict_box: bool = False) -> MathGrade:
    """Grade a reply's final answer. With `strict_box`, only a boxed one counts.

    Safe on any thread and on any text. Raises `UsageError` if the answers need the `math` extra.
    """
    expected = "" if gold is None else str(gold)
    expected = unwrap(", ".join(final_answers(expected, boxed_only=True)) or expected)
    if not expected:
        raise UsageError(f"The gold answer is empty: {gold!r}.")
    answers = final_answers(last_reply(completion), boxed_only=strict_box)
    if not answers:
        return MathGrade(False, None)
    pred = " or ".join(answers)
    return MathGrade(_equivalent(pred, expected), pred[:MAX_LENGTH])


def _equivalent(pred: str, gold: str) -> bool:
    if pred == gold or max(len(pred), len(gold)) > MAX_LENGTH:
        return pred == gold
    if pred.isascii() and pred.isdigit() and gold.isascii() and gold.isdigit():
        return int(pred) == int(gold)
    pred, gold = normal_form(pred), normal_form(gold)
    verdict = _decide(pred, gold)
    if verdict is None:
        pred, gold = (", ".join(split_unit(item)[0] for item in _items(form)) for form in (pred, gold))
        return symbolic.equal(pred, gold)
    return verdict


def _decide(pred: str, gold: str, depth: int = 0) -> bool | None:
    """Compare two normal forms. None means that only algebra can tell."""
    if _squeezed(pred) == _squeezed(gold):
        return True
    if not pred or depth > 4 or (_TOWER.search(pred) and "^" not in gold):
        return False
    preds, golds = _items(pred), _items(gold)
    if len(preds) > 1 or len(golds) > 1:
        if _MANY_VALUES.search(pred) or _MANY_VALUES.search(gold):
            return None
        if len(golds) == 1 and len(_coordinates(gold) or ()) == len(preds) and " or " not in pred:
            return _decide_one(f"({pred})", gold, depth)  # a tuple without its brackets
        if len(preds) > 2 * len(golds) + 8:
            return False
        # The order is free, but nothing may be missing and nothing added: that is what fails a hedge.
        table = [[_decide(one, other, depth + 1) for other in golds] for one in preds]
        return _all(_any(row) for row in [*table, *zip(*table, strict=True)])
    return _decide_one(preds[0], golds[0], depth)


def _decide_one(pred: str, gold: str, depth: int) -> bool | None:
    names = _NAMED.match(pred), _NAMED.match(gold)
    if names[0] and names[1] and _squeezed(names[0][1]) != _squeezed(names[1][1]):
        return None
    pred, gold = (_NAMED.sub("", form, 1) if _NAMED.match(form) else form for form in (pred, gold))
    (pred, unit), (gold, gold_unit) = split_unit(pred), split_unit(gold)
    if unit and gold_unit and unit != gold_unit:
        return False
    if _squeezed(pred) == _squeezed(gold):
        return True
    one, other = read_number(pred), read_number(gold)
    if one and other:
        return _same_number(one, other)
    word, gold_word = _WORDS.fullmatch(pred), _WORDS.fullmatch(gold)
    if word and gold_word and (len(pred) > 3 or sorted(pred) != sorted(gold)):  # "xy" may be "yx"
        return word[1].casefold() == gold_word[1].casefold()
    if (word and other) or (gold_word and one):
        return False
    if (matrix := _MATRIX.fullmatch(pred)) and (gold_matrix := _MATRIX.fullmatch(gold)):
        cells, gold_cells = (re.split(r" ?(&|\\\\) ?", found[2]) for found in (matrix, gold_matrix))
        if cells[1::2] == gold_cells[1::2]:  # the same shape
            return _all(_decide(a, b, depth + 1) for a, b in zip(cells[::2], gold_cells[::2], strict=True))
    parts, gold_parts = _coordinates(pred), _coordinates(gold)
    if parts and gold_parts:
        if len(parts) != len(gold_parts) or (pred[0], pred[-1]) != (gold[0], gold[-1]):
            return False
        return _all(_decide(a, b, depth + 1) for a, b in zip(parts, gold_parts, strict=True))
    return False if (parts and other) or (gold_parts and one) else None


def _same_number(one: Number, other: Number) -> bool:
    if one.percent != other.percent:  # a question about percent may have either 50 or 0.5 as its gold
        share, bare = (one, other) if one.percent else (other, one)
        return bare.value in (share.value, share.value / 100)
    for rounded, exact in ((one, other), (other, one)):
        if rounded.decimals >= 6 and not exact.decimals and exact.value.denominator > 1:
            error = abs(rounded.value - exact.value)
            return bool(2 * error * 10**rounded.decimals <= 1 and error * 10**4 < abs(exact.value))
    return one.value == other.value


def _items(form: str, listed: bool = False) -> list[str]:
    """The parts between top-level commas, "or" and "and". Braces around a whole set are dropped."""
    if not listed and "," in form and read_number(split_unit(_NAMED.sub("", form, 1))[0]):
        return [form]  # its commas separate thousands
    is_set = form.startswith("\\{") and form.endswith("\\}") and form.count("\\{") == 1
    if is_set and not re.search(r"[|:]|\\mid", form):
        form = form[2:-2]
    items, start, depth = [], 0, 0
    for found in _ITEM_ENDS.finditer(form):
        depth += (found[0] in "([{") - (found[0] in ")]}")
        if depth < 0:
            return [form]
        if not depth and found[0] not in ")]}":
            items.append(form[start : found.start()].strip())
            start = found.end()
    return [item for item in (*items, form[start:].strip()) if item] or [form]


def _coordinates(form: str) -> list[str] | None:
    """The parts of a tuple or an interval."""
    parts = _items(form[1:-1], listed=True) if form[:1] in ("(", "[") and form[-1] in ")]" else []
    return parts if len(parts) > 1 else None


def _squeezed(form: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"(?<=\d), (?=\d)", ";", form))


def _all(verdicts: Iterable[bool | None]) -> bool | None:
    seen = set(verdicts)
    return False if False in seen else None if None in seen else True


def _any(verdicts: Iterable[bool | None]) -> bool | None:
    seen = set(verdicts)
    return True if True in seen else None if None in seen else False
