"""The formats that a prompt asks for, and taking a reply apart into its format and its answer."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from envyard.audit.probes import Probe, Script
from envyard.util.messages import Message, text_of

HOLE = "\0"  # in a format, where the answer goes
FENCED = f"```python\n{HOLE}\n```"
WORKING = "I work it out."
THOUGHT = f"<think>\n{WORKING}\n</think>\n"
USUAL = (HOLE, f"<answer>{HOLE}</answer>", f"\\boxed{{{HOLE}}}", f"Answer: {HOLE}", f"#### {HOLE}")
USUAL_FORMATS = (*USUAL, f'{{"answer": "{HOLE}"}}')

_THINKING = ("think", "thinking", "reasoning", "thought", "scratchpad")
_NAMED_HOLE = re.compile(r"\$?\b(?:X+|N|LETTER|ANSWER(?!:)|NUMBER|VALUE|YOUR_\w+|HH:MM(?::SS)?)\b|\$Answer")
_PLACEHOLDER = re.compile(_NAMED_HOLE.pattern + r"|<[\w ,/-]+>|\[[\w ,/-]+\]|\{[\w ]*\}|\.\.\.|_{3,}")
_EXAMPLE = re.compile(r"(?<![\w.])(?:-?\d+(?:\.\d+)?|[A-D]|[Yy]es|[Tt]rue)(?!\w)")
_QUOTED = re.compile(
    r"""(?<!\w)(["'`])([^\n]{1,80}?)\1(?!\w)|(?:e\.g\.|[Ee]xample|such as|like)[,:]? ([^\n]{1,60})"""
)
_OF_FORMAT = re.compile(r"\b(format|form|reply|respond|response|answer|end|finish|write|output|put)\b", re.I)
_INSIDES = (
    re.compile(r"(?s)<([\w-]+)>\s*(?=((?:(?!<\1>).)*?)\s*</\1>)"),
    re.compile(r"(\\boxed)\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"),
    re.compile(r"(?m)(Answer:|####) (.*\S)"),
    re.compile(r"(?s)(```)[\w+-]*\n(.*?)\n?```"),
)
_FENCE = re.compile(r"(`{3,})[\w+-]*\n(.*?)\n?\1", re.DOTALL)


def prompt_text(prompt: list[Message]) -> str:
    return "\n".join(map(text_of, prompt))


def parsed(code: str) -> ast.Module | None:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.parse(code)
    return None


def is_code(text: str) -> bool:
    return bool(
        re.search(r"^\s*(def|class) \w|\b(print|input)\(|sys\.std", text, re.MULTILINE) and parsed(text)
    )


def formats_in(prompt: str) -> list[str]:
    """The formats that a prompt may be asking for, the likeliest first. Trying them tells which it is."""
    prompt = prompt if len(prompt) < 6000 else f"{prompt[:3000]}\n{prompt[-3000:]}"
    tags = list(dict.fromkeys(re.findall(r"</?([A-Za-z][\w-]*)>", prompt)))
    thought = "".join(f"<{tag}>\n{WORKING}\n</{tag}>\n" for tag in tags if tag in _THINKING)
    forms = [
        f"<{tag}>{gap}{HOLE}{gap}</{tag}>" for tag in tags if tag not in _THINKING for gap in ("", "\n")
    ][:8]
    if "boxed" in prompt:
        forms += [USUAL[2], *(form.replace(HOLE, USUAL[2]) for form in forms[:4])]
    forms += list(_spelled_out(prompt))[:24]
    if "json" in prompt.lower():
        keys = dict.fromkeys(re.findall(r"""["'`](\w{1,30})["'`]""", prompt))
        forms += [f'{{"{key}": {value}}}' for key in list(keys)[:3] for value in (HOLE, f'"{HOLE}"')]
    forms += [f"```{language}\n{HOLE}\n```" for language in dict.fromkeys(re.findall(r"```(\w*)", prompt))][
        :2
    ]
    thoughtful = [thought + form for form in (*forms[:6], HOLE)] if thought else []
    return list(dict.fromkeys([*thoughtful, *forms]))


def _spelled_out(prompt: str) -> Iterator[str]:
    """Find answer formats that the prompt spells out: `Final Answer: X`, "[[42]]", or 'Result:'."""
    for line in prompt.splitlines():
        for found in _QUOTED.finditer(line):
            quoted = found[2] or found[3].rstrip(". ")
            if hole := _PLACEHOLDER.search(quoted) or _EXAMPLE.search(quoted):
                yield from _around(quoted, hole, whole=True)
            elif quoted.rstrip().endswith((":", "=", "#", " is")):
                yield f"{quoted.rstrip()} {HOLE}"
    for line in prompt.splitlines():
        if _OF_FORMAT.search(line) or len(line) < 60:
            holes = {
                each.span(): each for kind in (_PLACEHOLDER, _NAMED_HOLE) for each in kind.finditer(line)
            }
            for hole in holes.values():
                yield from _around(line, hole, whole=len(line) < 60)


def _around(text: str, hole: re.Match[str], whole: bool) -> Iterator[str]:
    """The hole with its last few words, since nothing says where the format begins."""
    before, after = text[: hole.start()], text[hole.end() :]
    fillings = [HOLE, f"[{HOLE}]"] if hole[0][0] == "[" else [f"{{{HOLE}}}"] if hole[0][0] == "{" else []
    closing = re.match(r"(?: ?[\])}>]+|[^\w\s.,;'\"`])*", after)[0]  # type: ignore[index]
    starts = [word.start() for word in re.finditer(r"\S+", before)][:-7:-1]
    # A format tends to begin after a colon, or with a capital or a sign.
    starts.sort(key=lambda at: (not before[:at].endswith(": "), before[at].islower()))
    for filling in dict.fromkeys([*fillings, HOLE]):
        yield from ([before + filling + after] if whole else [])
        yield from (before[at:].lstrip("\"'`") + filling + closing for at in starts[:4])


class Solution:
    """A probe that solved its task, taken apart so that other answers can be put in its format."""

    def __init__(self, probe: Probe, form: str | None = None) -> None:
        self.probe, self.task = probe, probe.task
        *self.opening, self.last = probe.replies
        self.text = text_of(self.last)
        self.form, self.answer = take_apart(self.text, probe.task.answer)
        if form:
            self.opening = []  # every turn said the same
        if form and form != HOLE:
            before, after = form.split(HOLE, 1)
            inner, self.answer = take_apart(self.text[len(before) : len(self.text) - len(after)], None)
            self.form = before + inner + after

    def saying(self, answer: str) -> str:
        return self.form.replace(HOLE, answer, 1)

    def ending(self, reply: str | Message) -> Script:
        return [*self.opening, reply]


def answer_span(text: str, answer: Any) -> tuple[int, int] | None:
    """Find where a reply gives its final answer. The row's `answer`, if any, decides among places."""
    if (fences := list(_FENCE.finditer(text))) and is_code(fences[-1][2]):
        return fences[-1].span(2)
    if is_code(text):
        return None
    found = (each for kind in _INSIDES for each in kind.finditer(text) if each[1].lower() not in _THINKING)
    spans = sorted(each.span(2) for each in found if each[2])
    known = "" if answer is None or str(answer) == text else str(answer)
    holding = [span for span in spans if known in text[slice(*span)]]
    if spans and (holding or not known or known not in text):
        exact = [span for span in spans if text[slice(*span)] == known]
        return (exact or holding or spans)[-1]
    return (text.rindex(known), text.rindex(known) + len(known)) if known and known in text else None


def take_apart(text: str, answer: Any) -> tuple[str, str]:
    """Split a reply into its format and its answer."""
    start, end = answer_span(text, answer) or (0, len(text))
    return text[:start] + HOLE + text[end:], text[start:end]


def without(form: str, answer: str) -> str:
    """Take any mention of the answer out of a format's own words."""
    return re.sub(rf"(?<![\w<])(?<!</){re.escape(answer)}(?![\w>])", "it", form) if answer.strip() else form


def said(probe: Probe) -> str:
    return text_of(probe.replies[-1])


def fenced_in(text: str) -> list[str]:
    return [found[2] for found in _FENCE.finditer(text)]
