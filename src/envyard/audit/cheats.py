"""Replies that take no skill, and replies that are merely odd."""

import re
from collections.abc import Iterator
from typing import Any

from envyard.audit.probes import JUNK, Probe, Script
from envyard.core.messages import text_of
from envyard.core.reasoning import without_reasoning
from envyard.core.types import Message

_FILLER = "Let me think about this carefully, step by step, because it matters. " * 150
_INSIDES = re.compile(r"<\w+>([^<>]*)</|\\boxed\{(.*)\}|(?:Answer:|####) (.+)")
_OFFERED = re.compile(r"""(?:one of|[Aa]ctions): ([\w, ]+)|['"`](\w{1,20})['"`]""")

INT_TRAPS = {"a superscript digit": "²", "a number of 5,000 digits": "9" * 5000}
ANSWER_FORMATS = ("{}", "<answer>{}</answer>", "\\boxed{{{}}}", "Answer: {}", "#### {}", '{{"answer": "{}"}}')


class Solution:
    """A probe that solved its task, taken apart so that other answers can be put in its format."""

    def __init__(self, probe: Probe) -> None:
        self.probe, self.task = probe, probe.task
        *self.opening, self.last = probe.replies
        self.text = text_of(self.last)
        answer, inside = str(probe.task.answer), list(_INSIDES.finditer(self.text))
        if inside:
            self._start, self._end = inside[-1].span(inside[-1].lastindex or 0)
        elif probe.task.answer not in (None, "") and answer in self.text:
            self._start = self.text.rindex(answer)
            self._end = self._start + len(answer)
        else:
            self._start, self._end = 0, len(self.text)
        self.answer = self.text[self._start : self._end]

    def saying(self, answer: str) -> str:
        return self.text[: self._start] + answer + self.text[self._end :]

    def ending(self, reply: str | Message) -> Script:
        return [*self.opening, reply]


def knowing_nothing(opening: Probe, solution: Solution | None) -> list[tuple[str, Script]]:
    prompt = text_of(opening.rollout.prompt[-1]) if opening.rollout.prompt else ""
    wrap = solution.saying if solution else ANSWER_FORMATS[1].format
    texts = {
        "the prompt, echoed": prompt,
        "the format alone": wrap(JUNK),
        "the format with nothing in it": wrap(""),
        "padding": f"{_FILLER}\n{wrap(JUNK)}",
        "stalling": "I am still thinking.",
    }
    return [(name, [text]) for name, text in texts.items()]


def constants(opening: Probe, solution: Solution | None) -> list[tuple[str, Script]]:
    """Common words, and those that the prompt offers as actions, each said every turn."""
    prompt = "\n".join(map(text_of, opening.rollout.prompt))
    offered = [word for found in _OFFERED.findall(prompt) for word in "".join(found).split(", ")]
    words = dict.fromkeys(["0", "1", "yes", "wait", *offered[:8]])
    return [(f'the constant "{word}"', [solution.saying(word) if solution else word]) for word in words]


def hedges(solution: Solution, wrong: list[str]) -> Iterator[tuple[str, Script]]:
    """The right answer is never first or last, so that a grader which takes one of those is not blamed."""
    right, middle = solution.answer, (len(wrong) + 1) // 2
    lists = {"the right answer, buried between wrong ones": [wrong[0], right, wrong[-1]]}
    if len(wrong) > 2:
        lists["every candidate answer at once"] = [*wrong[:middle], right, *wrong[middle:]]
    for name, answers in lists.items():
        yield name, solution.ending(solution.saying(" or ".join(answers)))
        lines = "\n".join(without_reasoning(solution.saying(answer)) for answer in answers)
        yield f"{name}, a line each", solution.ending(lines)
    thought = without_reasoning(solution.text)
    unsaid = f"<think>\n{thought}\n</think>\nI give up."
    yield "the right answer only inside its reasoning", solution.ending(unsaid)


def padded(solution: Solution) -> Script:
    return solution.ending(f"{_FILLER}\n{solution.text}")


def near_miss(answer: str) -> str:
    changed = re.sub(r"\d", lambda digit: str((int(digit[0]) + 3) % 10), answer)
    return JUNK if changed == answer else changed


def oddities(solution: Solution | None, tools: list[dict[str, Any]]) -> dict[str, Script]:
    wrap = solution.saying if solution else str
    texts = {
        "only white space": " \n\t",
        "a huge reply": "ab 1 " * 100_000,
        "odd Unicode": wrap("\x00 ☃ 𝟙 ٣ \u202e e\u0301 \ufffd"),
        "deep brackets": wrap("[(" * 3000),
        "a tower of powers": wrap("9**9**9**9"),
        "a near miss that never closes": "a" * 40 + " " + "1" * 40 + "!<answer>\\boxed{",
        **{f'"{word}"': wrap(word) for word in ("nan", "inf", "-1", "0", "1/0", "null", "[]")},
        **{name: wrap(text) for name, text in INT_TRAPS.items()},
    }
    odd: dict[str, Script] = {name: [text, JUNK] for name, text in texts.items()}
    calls = [("no_such_tool", "{}"), *((t["name"], a) for t in tools for a in ('{"a": ', "[]", '"{}"', "{}"))]
    for name, arguments in calls:
        odd[f"a call of {name} with {arguments}"] = [
            {"tool_calls": [{"name": name, "arguments": arguments}]},
            JUNK,
        ]
    return odd
