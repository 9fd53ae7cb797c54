"""The normal form of a math answer, and the plain numbers among them. No LaTeX is parsed here."""

import re
from fractions import Fraction
from typing import NamedTuple

_SYMBOLS = str.maketrans(
    {
        "−": "-",
        "–": "-",
        "×": "\\times ",
        "·": "\\cdot ",
        "÷": "/",
        "π": "\\pi ",
        "∞": "\\infty ",
        "±": "\\pm ",
    }
    | {"∪": "\\cup ", "≤": "\\le ", "≥": "\\ge ", "°": "^\\circ", "²": "^2", "³": "^3", "，": ",", "~": " "}
    | {"\xa0": " ", "\u2009": "\\,", "\u202f": "\\,"}
)
_TEXT = r"\\(?:text(?:rm|normal|bf|it)?|mbox|math(?:rm|bf|it)|boldsymbol)\s*"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\\\", "\0"),  # a matrix's row break, hidden from the rules for single backslashes
        (r"\\?\$|\*\*|\\[()]|\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-z])\.?", ""),
        (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3}(?!\d))", ""),
        (r"\\[,;: ]|\\q?quad", " "),
        (r"\\!", ""),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\(le|ge)q(?:slant)?", r"\\\1"),
        (r"√\s*(?:(\d+|[a-z])|\(([^()]*)\))", r"\\sqrt{\1\2}"),
        (r"\\frac\s*(\w)", r"\\frac{\1}"),
        (r"(\\frac\s*\{[^{}]*\}|\\sqrt)\s*(\w)", r"\1{\2}"),
        (r"\^\s*(?:\{\s*\\circ\s*\}|\\circ)|\\degree", " degrees "),
        (r"([_^])\{(\w)\}(?!\d)", r"\1\2"),
        (r"\\%|\bpercent\b", "%"),
        (_TEXT + r"\{\s*([ie]|[^{}A-Za-z]*)\s*\}", r"\1"),
        (_TEXT + r"\{([^{}]*)\}", r" \1 "),
        (r"(?<=\d)(?:\^\{\s*(?:st|nd|rd|th)\s*\}|(?:st|nd|rd|th)\b)", ""),
        (r"\s+", " "),
        (r"^(-?[1-9]\d{0,2}) (\d{3})(?: (\d{3}))?(?: (\d{3}))?$", r"\1\2\3\4"),
        (r"\0", r"\\\\"),
    ]
]
_LEAD_IN = re.compile(
    r"(?i)^(?!.*\b(?:not|or|if)\b)(?:(?:the|so|thus|therefore|it)\b[^=]{0,80}?) (?:is|are|equals):? "
)
_ASIDE = re.compile(r" \([a-z]{3,}(?: [a-z]+)*\)$")

_KNOWN_UNITS = {
    name: names.split()[0]
    for names in [
        "mm millimeter millimetre",
        "cm centimeter centimetre",
        "m meter metre",
        "km kilometer kilometre",
        "in inch inches",
        "ft foot feet",
        "yd yard",
        "mi mile",
        "mg milligram",
        "g gram",
        "kg kilogram",
        "lb pound",
        "oz ounce",
        "ml milliliter",
        "l liter litre",
        "s sec second",
        "min minute",
        "h hr hour",
        "day",
        "week",
        "month",
        "year",
        "cent",
        "dollar usd",
        "degree deg",
        "rad radian",
        "mph",
        "sq",
        "cu",
    ]
    for name in names.split()
}
# After a number, these words change its value or take it back.
_NOT_UNITS = re.compile(
    r"(?i)\b(or|and|not|no|is|if|maybe|perhaps|wrong|incorrect|more|less|least|most|plus|minus|times|over|mod|pi"
    r"|sqrt|root|factorial|squared|cubed|half|halves|(third|quarter|fourth|fifth|tenth|dozen|hundred|thousand)s?"
    r"|\w+illions?)\b"
)
_UNIT = re.compile(r"(?:(?<=[\d})])|(?<=\\pi))( ?)([A-Za-z]+\.?(?:[ /][A-Za-z]+\.?){0,2})(?: ?\^[23])?$")
_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_NUMBER = re.compile(
    rf"(?P<sign>[+-]?) ?(?:(?P<plain>{_DIGITS})"
    rf"(?:(?:[eE]| ?\\(?:times|cdot) ?10\^)(?P<power>\{{-?\d{{1,3}}\}}|[+-]?\d{{1,3}}))?"
    rf"|(?:(?P<whole>\d+)(?: ?(?=\\)| (?=\d)))?"
    rf"(?:\\frac ?\{{ ?(?P<top>-?(?:{_DIGITS})) ?\}} ?\{{ ?(?P<bottom>-?(?:{_DIGITS})) ?\}}"
    rf"|(?P<left>{_DIGITS}) ?/ ?(?P<right>{_DIGITS})))(?P<percent> ?%)?",
    re.ASCII,
)


class Number(NamedTuple):
    value: Fraction
    decimals: int = 0  # as written
    percent: bool = False


def normal_form(answer: str) -> str:
    answer = answer.translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        answer = pattern.sub(replacement, answer)
    return _ASIDE.sub("", _LEAD_IN.sub("", answer.strip())).rstrip(". ")


def split_unit(form: str) -> tuple[str, str | None]:
    """The quantity, and its unit if that is a known one. "2m" and "2 xy" are products, and stay whole."""
    found = _UNIT.search(form)
    if found and not _NOT_UNITS.search(found[2]):
        words = re.findall("[a-z]+", found[2].lower())
        known = [_KNOWN_UNITS.get(word) or _KNOWN_UNITS.get(word.removesuffix("s")) for word in words]
        spaced = bool(found[1])
        if (known[0] and (spaced or len(words[0]) > 1)) or (spaced and len(words[0]) > 3):
            return form[: found.start()], known[0] if len(words) == 1 else None
    return form.replace(" degrees", ""), None


def read_number(form: str) -> Number | None:
    found = _NUMBER.fullmatch(form)
    if not found:
        return None
    parts = {name: text.replace(",", "") for name, text in found.groupdict("").items()}
    decimals = 0
    if parts["plain"]:
        value = Fraction(parts["plain"]) * Fraction(10) ** int(parts["power"].strip("{}") or 0)
        decimals = 0 if parts["power"] else len(parts["plain"].partition(".")[2])
    elif bottom := Fraction(parts["bottom"] or parts["right"]):
        value = Fraction(parts["top"] or parts["left"]) / bottom
        if parts["whole"] and not 0 < value < 1:  # a product, not a mixed number
            return None
        value += int(parts["whole"] or 0)
    else:
        return None
    return Number(-value if parts["sign"] == "-" else value, decimals, bool(parts["percent"]))
