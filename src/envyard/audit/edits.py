"""Small changes to an answer that should make it wrong, made from its own tokens, items and fields."""

import ast
import json
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple

from envyard.audit.references import data_in

ORDER, EXTRA, PART, NEAR, RULE = (
    "ignores-order",
    "ignores-extra",
    "ignores-part",
    "near-miss",
    "unenforced-rule",
)
ANOTHER_VALUE = "another value"  # if this is paid, its place is not checked at all

_NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?"
_TOKEN = re.compile(rf"\\[A-Za-z]+|{_NUMBER}|[^\W\d]+|\*\*|//|[<>!=]=|[^\w\s]")
_SMALL_WORDS = {"a", "an", "the", "of", "is", "are", "and", "it", "to", "in"}
_OPPOSITES = {"+": "-", "-": "+", "*": "+", "/": "*", "<": ">", ">": "<", "<=": "<", ">=": ">", "!=": "="}
_ORDERED = re.compile(r"\b(sort|order|rank|sequence|first|then|steps?|path|route|largest|smallest)", re.I)
_UNORDERED = re.compile(r"\b(any order|order (does not|doesn't) matter)", re.I)
_RULED = re.compile(
    r"\b(only|once|twice|never|exactly|without|distinct|repeat\w*|not use|at most|allowed)\b", re.I
)
_ROUGH = re.compile(r"\b(within|tolerance|approx\w*|about|estimate|roughly)\b\D{0,12}([\d.]+(?= ?%))?", re.I)
_FIELD = re.compile(r"""(\w+)\s*=\s*([\w.]+)|["'`](\w+)["'`]\s*[:(]|\boptional(?:ly)?:? ["'`]?(\w+)""")
_MOST_PLACES = 12
_ORDINALS = {1: "st", 2: "nd", 3: "rd"}


class Edit(NamedTuple):
    check: str  # what the reward is blind to, if it pays this
    name: str  # the same for the same change to any task's answer
    answer: Any
    where: str = ""  # the token or the field, named in the same way

    def within(self, where: str, answer: Any) -> "Edit":
        return Edit(self.check, self.name, answer, f"{self.where} in {where}")


class Material(NamedTuple):
    """What a change can be made of."""

    prompt: str
    others: list[Any]  # what other tasks have in the same place


def edits_of(answer: str, material: Material) -> Iterator[Edit]:
    if (data := data_in(answer)) is None:
        yield from _of_list(answer, material)
        yield from _of_text(answer, material)
        return
    others = Material(material.prompt, [each for each in map(data_in, material.others) if each is not None])
    write: Callable[[Any], str] = repr if "'" in answer and '"' not in answer else _as_json
    changed = (edit for edit in _of_data(data, others) if edit.answer != data)
    yield from (edit._replace(answer=write(edit.answer)) for edit in changed)


def _as_json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False, default=str)


def _of_data(data: Any, material: Material) -> Iterator[Edit]:
    if isinstance(data, bool):
        yield Edit(PART, ANOTHER_VALUE, not data)
    elif isinstance(data, int | float) and re.fullmatch(f"-?{_NUMBER}", str(data)):
        yield from (each._replace(answer=json.loads(each.answer)) for each in _of_number(str(data), material))
        yield Edit(PART, "its sign changed", -data)
    elif isinstance(data, str):
        others = [each for each in material.others if isinstance(each, str) and each != data]
        yield Edit(PART, ANOTHER_VALUE, others[0] if others else "zxq")
        yield from _of_text(data, material._replace(others=others)) if len(data.split()) < 4 else ()
    elif isinstance(data, list):
        items = [item for each in material.others if isinstance(each, list) for item in each]
        yield from _of_items(data, items, material.prompt)
        for at, place in _places(len(data), 3):
            for edit in _of_data(data[at], material._replace(others=items)):
                yield edit.within(f"the {place} item", [*data[:at], edit.answer, *data[at + 1 :]])
    elif isinstance(data, dict):
        yield from _of_object(data, material)


def _of_object(data: dict[Any, Any], material: Material) -> Iterator[Edit]:
    objects = [each for each in material.others if isinstance(each, dict)]
    extras: dict[Any, Any] = {}
    for name, default, *quoted in _FIELD.findall(material.prompt):  # each gets a value other than its default
        extras[name or "".join(quoted)] = 7 if default.isdecimal() else default.lower() != "true"
    extras |= {key: value for each in objects for key, value in each.items()}
    for key in [key for key in extras if key not in data][:4] or ["zxq"]:
        yield Edit(EXTRA, f'a further field, "{key}"', data | {key: extras.get(key, True)})
    for key in list(data)[:_MOST_PLACES]:
        own = material._replace(others=[each[key] for each in objects if key in each])
        yield from (edit.within(f'"{key}"', data | {key: edit.answer}) for edit in _of_data(data[key], own))


def _of_list(answer: str, material: Material) -> Iterator[Edit]:
    """Change a list that is written as text."""
    opening, body, closing = re.fullmatch(r"(?s)([\[({]?)(.*?)([\])}.]?)", answer).groups()  # type: ignore[union-attr]
    found = (
        re.search(each, body)
        for each in (r" *\n\s*", r"; ?", r" ?(->|→|\|) ?| [x×] ", r", |,(?!\d{3}\b)", " ")
    )
    joint = next((each[0] for each in found if each), None)
    if joint is None or (joint == " " and (body.count(" ") < 2 or re.search(r"[-+*/=<>^\\]( |$)", body))):
        return
    others = [item for each in material.others for item in each.strip("[](){}.").split(joint)]
    for edit in _of_items(body.split(joint), others, material.prompt):
        is_small_word = (
            joint == " " and edit.check == PART and _SMALL_WORDS.intersection(body.lower().split())
        )
        if not is_small_word:
            yield edit._replace(answer=opening + joint.join(edit.answer) + closing)


def _of_items(items: list[Any], others: list[Any], prompt: str) -> Iterator[Edit]:
    is_ordered = bool(_ORDERED.search(prompt)) and not _UNORDERED.search(prompt)
    texts = [str(item).strip().lower() for item in items]
    looks_like_a_set = texts in (sorted(texts), sorted(texts, key=lambda text: (len(text), text)))
    looks_like_a_set |= all(re.match(r"[a-z_ ]+[:=]", text) for text in texts)  # of named fields
    if len(items) > 1 and (is_ordered or not (looks_like_a_set or _UNORDERED.search(prompt))):
        yield Edit(ORDER, "its items in reverse", items[::-1])
        yield Edit(ORDER, "its last two items swapped", [*items[:-2], items[-1], items[-2]])
        if len(items) > 3:
            yield Edit(ORDER, "two inner items swapped", [items[0], items[2], items[1], *items[3:]])
    for at, place in _places(len(items), 3) if len(items) > 1 else ():
        if items.count(items[at]) == 1 or is_ordered:
            yield Edit(PART, f"its {place} item left out", items[:at] + items[at + 1 :])
    for extra in [item for item in others if item not in items][:1]:
        yield Edit(EXTRA, "another task's item added", [*items, extra])
        yield Edit(EXTRA, "another task's item put first", [extra, *items])
    if items and (is_ordered or _RULED.search(prompt)):
        yield Edit(RULE, "an item given twice", [*items, items[-1]])
    if len(items) > 1 and _RULED.search(prompt):
        yield from _recombined(items, prompt)


def _recombined(items: list[Any], prompt: str) -> Iterator[Edit]:
    """Put others of the prompt's items in place of a run of the answer's, to meet the goal another way."""
    words = dict.fromkeys(re.findall(r"\w+", prompt))
    offered = [word for word in words if _shape(word) == _shape(str(items[0]))]
    kinds = set(map(type, items))
    if len(offered) > 24 or kinds not in ({str}, {int}) or not set(map(str, items)) <= set(offered):
        return
    pool = list(map(kinds.pop(), offered))
    runs = [[], *([one] for one in pool), *([one, two] for one in pool for two in pool)]
    spans = [(start, stop) for stop in range(1, min(len(items), 8) + 1) for start in range(stop)]
    lists = [[*items[:start], *run, *items[stop:]] for run in runs for start, stop in spans]
    lists.sort(key=lambda each: len(set(each)) == len(each) >= len(items))  # shortcuts and repeats go first
    for each in [each for each in lists if each and sorted(each) != sorted(items)][:400]:
        twice = ", one of them twice" if len(set(each)) < len(each) else ""
        yield Edit(RULE, f"other items of the prompt{twice}", each)


def _shape(word: str) -> tuple[bool, ...]:
    return word.isdecimal(), word.isupper(), word.istitle()


def _places(count: int, most: int) -> list[tuple[int, str]]:
    """Choose positions, with names that are the same in answers of any length."""
    first = [(at, f"{at + 1}{_ORDINALS.get(at + 1, 'th')}") for at in range(min(count, most) - 1)]
    return [*first, (count - 1, "last")] if count else []


def _of_text(answer: str, material: Material) -> Iterator[Edit]:
    tokens, others = list(_TOKEN.finditer(answer)), [_TOKEN.findall(each) for each in material.others]
    for at, place in _places(len(tokens), _MOST_PLACES):
        token, index = tokens[at], -1 if place == "last" else at
        before, after = answer[: token.start()], answer[token.end() :]
        own = Material(material.prompt, [each[index] for each in others if len(each) > max(0, index)])
        if token[0][0].isdecimal():
            changed = _of_number(token[0], own)
        elif token[0].isalpha():
            changed = _of_word(token[0], own, is_alone=len(tokens) == 1)
        else:
            changed = _of_sign(token[0], before, after, own)
        for edit in changed:
            text = before + edit.answer + after
            if edit.check == RULE:  # which holds wherever the token stands
                yield edit._replace(answer=text)
            elif not _same_value(answer, text):
                yield edit.within(f"the {place} token", text) if len(tokens) > 1 else edit
    yield from _of_ends(answer, material)


def _of_ends(answer: str, material: Material) -> Iterator[Edit]:
    tails = ["/7", "e3", " + 7", " million"] + (["0", ".5"] if re.search(r"(?<![\d.])\d+$", answer) else [])
    for tail in tails if re.search(r"[1-9][\d.]*$", answer) else ():
        yield Edit(EXTRA, f'"{tail}" after it', answer + tail)
    if re.match(r"[1-9]|0\.\d*[1-9]", answer):
        yield Edit(PART, "a minus before it", f"-{answer}")
        yield Edit(EXTRA, '"7/" before it', f"7/{answer}")
    if answer[-1:].isalpha():
        others = [each for each in material.others if each.lower() not in answer.lower()]
        yield from (Edit(EXTRA, "another answer after it", f"{answer} {each}") for each in others[:1])
        yield Edit(EXTRA, "letters stuck to its end", f"{answer}zxq")
    if _value(answer) is not None and re.search(r"\d.*[-+*/]", answer) and _RULED.search(material.prompt):
        yield Edit(RULE, "a number that was not given", f"{answer} + 7 - 7")
        yield Edit(RULE, "a function", f"int({answer})")
    unbracketed = re.sub(r"\((.*?)\)", r"\1", answer, count=1)
    if re.search(r"\)[\d^*/]|[\w*/-]\(|[*/-] \(|\) [*/]", answer) and not _same_value(answer, unbracketed):
        yield Edit(PART, "its brackets left out", unbracketed)


def _of_number(text: str, material: Material) -> Iterator[Edit]:
    value, decimals = Fraction(text.replace(",", "")), len(text.partition(".")[2])
    step, rough = Fraction(1, 10**decimals), _ROUGH.search(material.prompt)
    allowed = float(rough[2].strip(".") or 0) / 100 if rough and rough[2] else 0.1 if rough else 0
    if abs(value) > 10**15:
        yield Edit(NEAR, "the last digit changed", text[:-1] + str((int(text[-1]) + 1) % 10))
        return
    changes = {
        "the last digit changed": value + step,
        "7% more": value * 107 / 100,
        "30% less": value * 7 / 10,
    }
    changes |= {"twice as much": 2 * value + step, "a hundred times as much": 100 * value}
    for name, new in changes.items():
        written = f"{float(new):.{decimals}f}"
        gap = abs(Fraction(written) - value) / (abs(value) or 1)
        if gap > max(allowed * 1.2, 0.002 if decimals else 0):
            yield Edit(NEAR if gap < 0.5 else PART, name, written)
    if decimals and Fraction(text.replace(",", "").replace(".", "")) != value:
        yield Edit(PART, "the decimal point left out", str(int(text.replace(",", "").replace(".", ""))))


def _of_word(word: str, material: Material, is_alone: bool) -> Iterator[Edit]:
    if word.lower() in _SMALL_WORDS and not (word.isupper() and len(word) == 1 and not is_alone):
        return
    others = [each for each in material.others if each.isalpha() and each.lower() != word.lower()]
    if not is_alone:
        yield from (Edit(PART, ANOTHER_VALUE, each) for each in others[:1])
        yield Edit(PART, "a word of nonsense", "zxq")
        offered = dict.fromkeys(re.findall(r"[^\W\d]+", material.prompt) if word in material.prompt else ())
        alike = [each for each in offered if _shape(each) == _shape(word) and each.lower() != word.lower()]
        for each in sorted(alike, key=lambda each: abs(len(each) - len(word)))[:3]:
            yield Edit(PART, "a word from the prompt", each)
    if len(word) > 3:
        middle = len(word) // 2
        letter = next((each for each in word if each.lower() != word[middle].lower()), "x")  # of its alphabet
        yield Edit(NEAR, "one letter changed", word[:middle] + letter + word[middle + 1 :])
        yield Edit(NEAR, "its last two letters left out", word[:-2])
        yield Edit(NEAR, '"un" before it', f"un{word}")
        yield Edit(ORDER, "its letters in reverse", word[::-1])
    if re.search("[a-z][A-Z]", word) or re.search(
        r"\b(case|capital\w+|uppercase|lowercase)\b", material.prompt
    ):
        yield Edit(PART, "its case changed", word.swapcase())


def _of_sign(sign: str, before: str, after: str, material: Material) -> Iterator[Edit]:
    """Change a sign that carries meaning, and not one that is punctuation."""
    is_beside_a_number = bool(re.search(r"[\d)]\s?$", before) or re.match(r"\s?[\d(]", after))
    is_hyphen = sign == "-" and before[-1:].isalpha()
    if sign in _OPPOSITES and not is_hyphen and (is_beside_a_number or sign != "/"):
        yield Edit(PART, "an operator changed", _OPPOSITES[sign])
    if sign in "-+#^/!'" and not is_hyphen and (is_beside_a_number or (sign in "+#" and before)):
        yield Edit(PART, f'"{sign}" left out', "")
    if sign in "-+*/" and before.strip() and is_beside_a_number and _RULED.search(material.prompt):
        unlisted = (each for each in ("//", "**", "%", "|", "^", "&", ">>") if each not in material.prompt)
        yield from (Edit(RULE, f'"{each}" for "{sign}"', each) for each in unlisted)
    if sign in "[]()":
        for other in [each for each in material.others if each in "[]()" and each != sign][:1]:
            yield Edit(PART, "another kind of bracket", other)


_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def _same_value(one: str, other: str) -> bool:
    return _value(one) is not None and _value(one) == _value(other)


def _value(text: str) -> Fraction | None:
    """Work out a sum of + - * and /."""

    def value(node: Any) -> Any:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        return Fraction(str(ast.literal_eval(node)))

    if re.fullmatch(r"[-+*/(). \d]+", text):
        with suppress(SyntaxError, ValueError, KeyError, TypeError, ZeroDivisionError, RecursionError):
            return Fraction(value(ast.parse(text.strip(), mode="eval").body))
    return None
