"""Whether a reply's final answer is the gold one. Exact rules decide what they can; sympy gets the rest."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from msgspec import Struct

from envyard.grading import symbolic
from envyard.grading.extract import final_answers, unwrap
from envyard.grading.normal import Number, normal_form, read_number
from envyard.grading.units import DEGREES, SET_AS_TEXT, split_unit
from envyard.util.errors import UsageError
from envyard.util.messages import Message, last_reply

MAX_LENGTH = 1000  # characters; a longer answer is right only if it is the gold one to the letter

Compare = Callable[[str, str], bool | None]  # None if it cannot tell

_ITEM_ENDS = re.compile(r"[(\[{]|[)\]}]|,? (?:or|and) |[,;]")
_NAMED = re.compile(r"([A-Za-z](?:_\w)?(?: ?\+ ?[A-Za-z])*) ?= ?")
_WORDS = re.compile(r"\(?([A-Za-z][A-Za-z ]*)\)?")
_MANY_VALUES = re.compile(r"\\(?:pm|mp|cup|le|ge|in)(?![a-z])|[<>]")
_MATRIX = re.compile(r"\\begin\{([pb]matrix)\} ?((?:(?!\\begin).)*?) ?\\end\{\1\}")
_VARIABLES = re.compile(r"(?![A-Ea-e]$|[Nn][Oo]$)[A-Za-z]{1,2}")  # whose case counts, unlike an option's
_CLOCK = re.compile(r"0?(\d{1,2}):([0-5]\d)(:[0-5]\d)?")  # which is no ratio
_IN_A_BASE = re.compile(r"(\d[\dA-F.]*) ?_\{?(\d+)\}?")
_NO_ARITHMETIC = re.compile(r"_\{[^{}]*\}|_\w|(?<=[A-Za-z'])\([^()]*\)|\^\{-1\}|\\(?:frac|sqrt|cdot|times)")
_TOWER = re.compile(r"(?:\^[\s{(]*\d+\s*){3}")


class Grade(Struct, frozen=True):
    """`pred` is the answer as the model wrote it, or None if it gave none."""

    correct: bool
    pred: str | None


def grade_math(
    completion: str | Sequence[Message], gold: Any, *, strict_box: bool = False, closing: bool = False
) -> Grade:
    """Grade a reply's final answer. With `strict_box`, only a boxed one counts; for `closing`,
    see `final_answer`.

    Safe on any thread and on any text. Raises `UsageError` if the answers need the `math` extra.
    """
    expected = "" if gold is None else str(gold)
    expected = unwrap(", ".join(final_answers(expected, boxed_only=True)) or expected)
    if not expected:
        raise UsageError(f"The gold answer is empty: {gold!r}.")
    answers = final_answers(last_reply(completion), strict_box, closing)
    if not answers:
        return Grade(False, None)
    pred = " or ".join(answers)
    return Grade(equivalent(pred, expected), pred[:MAX_LENGTH])


def equivalent(pred: str, gold: str, *, with_algebra: bool = True) -> bool:
    """Whether two answers, already taken out of their replies, have the same value."""
    if pred == gold or max(len(pred), len(gold)) > MAX_LENGTH:
        return pred == gold
    if pred.isascii() and pred.isdigit() and gold.isascii() and gold.isdigit():
        return int(pred) == int(gold)
    pred, gold = normal_form(pred), normal_form(gold)
    verdict = _decide(pred, gold, lambda *_: None)
    return bool(_decide(pred, gold, symbolic.equal) if verdict is None and with_algebra else verdict)


def _decide(pred: str, gold: str, algebra: Compare, depth: int = 0) -> bool | None:
    """Compare two normal forms. What exact rules cannot tell is left to `algebra`."""
    if _squeezed(pred) == _squeezed(gold):
        return True
    if not pred or depth > 4 or (_TOWER.search(pred) and "^" not in gold):
        return False
    inner = partial(_decide, algebra=algebra, depth=depth + 1)
    preds, golds = _items(pred), _items(gold)
    if len(preds) == len(golds) == 1:
        return _decide_one(preds[0], golds[0], algebra, inner)
    if _MANY_VALUES.search(pred) or _MANY_VALUES.search(gold):
        return algebra(*(", ".join(split_unit(item)[0] for item in items) for items in (preds, golds)))
    if len(golds) == 1 and len(_coordinates(gold) or ()) == len(preds) and " or " not in pred:
        return inner(f"({pred})", gold)  # a tuple without its brackets
    if len(preds) == 1 and len(_coordinates(pred) or ()) == len(golds) and not re.search(r" or |\\\{", gold):
        return inner(pred, f"({gold})")
    # The order is free, but nothing may be missing and nothing added: that is what fails a hedge.
    if len(preds) == len(golds):
        return _paired(preds, golds, inner)
    if len(preds) > 2 * len(golds) + 8 or (len(golds) > 1 and " or " not in pred):
        return False
    all_wanted = (_any(inner(one, other) for other in golds) for one in preds)  # it may repeat itself
    none_missing = (_any(inner(one, other) for one in preds) for other in golds)
    return _all(chain(all_wanted, none_missing))


def _paired(preds: list[str], golds: list[str], same: Compare) -> bool | None:
    """Whether each item has a partner of its own."""
    unpaired = list(golds)
    for one in preds:
        partner = next((other for other in unpaired if same(one, other)), None)
        if partner is None:
            return _any(same(one, other) for other in unpaired)
        unpaired.remove(partner)
    return True


def _decide_one(pred: str, gold: str, algebra: Compare, inner: Compare) -> bool | None:
    (pred, unit), (gold, gold_unit) = split_unit(pred), split_unit(gold)
    names = _NAMED.match(pred), _NAMED.match(gold)
    if names[0] and names[1] and _squeezed(names[0][1]) != _squeezed(names[1][1]):
        return algebra(pred, gold)
    if _is_unsolved(pred, gold):
        return False
    if unit == DEGREES != gold_unit and "\\pi" in gold and "\\pi" not in pred:
        return algebra(f"\\frac{{{_unnamed(pred)}}}{{180}}\\pi", gold)
    if gold_unit == DEGREES != unit and "\\pi" in pred and "\\pi" not in gold:
        return algebra(pred, f"\\frac{{{_unnamed(gold)}}}{{180}}\\pi")
    if unit and gold_unit and unit != gold_unit:
        return False
    verdict = _decide_values(_unnamed(pred), _unnamed(gold), inner)
    return algebra(pred, gold) if verdict is None else verdict


def _decide_values(pred: str, gold: str, inner: Compare) -> bool | None:
    if _squeezed(pred) == _squeezed(gold):
        return True
    one, other = read_number(pred), read_number(gold)
    if one and other:
        return _same_number(one, other)
    for notation in (_CLOCK, _IN_A_BASE):
        if (written := notation.fullmatch(pred)) and (gold_written := notation.fullmatch(gold)):
            return written.groups() == gold_written.groups()
    word, gold_word = _WORDS.fullmatch(pred), _WORDS.fullmatch(gold)
    if word and gold_word and (len(pred) > 3 or sorted(pred) != sorted(gold)):  # "xy" may be "yx"
        are_variables = _VARIABLES.fullmatch(pred) and _VARIABLES.fullmatch(gold)
        return not are_variables and word[1].casefold() == gold_word[1].casefold()
    if (word and other) or (gold_word and one):
        return False
    if (matrix := _MATRIX.fullmatch(pred)) and (gold_matrix := _MATRIX.fullmatch(gold)):
        cells, gold_cells = (re.split(r" ?(&|\\\\) ?", found[2]) for found in (matrix, gold_matrix))
        if cells[1::2] == gold_cells[1::2]:  # the same shape
            return _all(map(inner, cells[::2], gold_cells[::2]))
    parts, gold_parts = _coordinates(pred), _coordinates(gold)
    if parts and gold_parts:
        if len(parts) != len(gold_parts) or (pred[0], pred[-1]) != (gold[0], gold[-1]):
            return False
        return _all(map(inner, parts, gold_parts))
    return False if (parts and other) or (gold_parts and one) else None


def _unnamed(form: str) -> str:
    return form[name.end() :] if (name := _NAMED.match(form)) else form


def _is_unsolved(pred: str, gold: str) -> bool:
    """Whether it is an equation such as 2x = 7, whose right side is not the unknown's value."""
    left, equals, _ = pred.partition("=")
    left = _NO_ARITHMETIC.sub("", left)
    unknowns = set(re.findall("[A-Za-z]", left))
    is_worked_on = "\\" not in left and re.search(r"[-\d]", left)
    return bool(
        equals and is_worked_on and len(unknowns) == 1 and "=" not in gold and unknowns.isdisjoint(gold)
    )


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
    """The parts of a tuple or an interval. If they are named x, y, z or a, b, c, they come in that order."""
    parts = _items(form[1:-1], listed=True) if form[:1] in ("(", "[") and form[-1] in ")]" else []
    names = "".join(sorted(name[1] if (name := _NAMED.match(part)) else "?" for part in parts))
    if len(parts) < 2:
        return None
    return sorted(parts) if "xyz".startswith(names) or "abcdef".startswith(names) else parts


def _squeezed(form: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"(?<=\d), (?=\d)", ";", form.replace(SET_AS_TEXT, "")))


def _first_of(deciding: bool, verdicts: Iterable[bool | None]) -> bool | None:
    """Stops at the deciding verdict, since each may cost a second of algebra."""
    otherwise: bool | None = not deciding
    for verdict in verdicts:
        if verdict is deciding:
            return deciding
        otherwise = None if verdict is None else otherwise
    return otherwise


_all, _any = partial(_first_of, False), partial(_first_of, True)
