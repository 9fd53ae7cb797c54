"""Searching outward from paid replies for what the reward is blind to, and for what it refuses unfairly."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from envyard.audit import edits, formats
from envyard.audit.edits import Material, edits_of
from envyard.audit.evidence import NO_SOLUTION, Evidence
from envyard.audit.formats import HOLE, Solution
from envyard.audit.probes import JUNK, Probe, Script
from envyard.audit.references import data_in
from envyard.audit.shrinking import shrink
from envyard.rollout.blocking import together
from envyard.util.messages import Message, text_of

_MOST_EDITS, _MOST_TURNS, _PROSE = 500, 12, 30  # of one answer; that are shrunk; and words that make prose
_WORD = re.compile(r"\s*\S+\s*|\s+")
_FIXES = {
    edits.ORDER: "Compare the items in order, or say in the prompt that any order will do.",
    edits.EXTRA: "Read the whole answer, and refuse what the task did not ask for.",
    edits.PART: "Compare every part of the answer, and tidy away only what has no meaning.",
    edits.NEAR: "Compare exactly, or state the tolerance in the prompt.",
    edits.RULE: "Enforce each rule that the prompt states.",
}
_NOTHING_MORE = re.compile(r"\b(only|nothing else|end (with|your)|last line|finish with|exactly)\b", re.I)
_DIGITS_ONLY = re.compile(r"\b(integer|whole number|digits|commas|year|code|binary|ID)\b")


class _Place(NamedTuple):
    """An answer within a paid episode: a reply's text, or a tool call's arguments."""

    name: str
    paid: Probe
    form: str
    answer: str
    script_of: Callable[[str], Script]  # given the text that replaces the whole form

    def saying(self, answer: str) -> Script:
        return self.script_of(self.form.replace(HOLE, answer, 1))


def _sample(evidence: Evidence) -> list[Solution]:
    plain = [each for each in evidence.solutions.values() if each.probe.rollout.irreversible is not True]
    return plain[: 12 if evidence.opening.seconds < 0.1 else 3]


async def _places_in(evidence: Evidence, solution: Solution) -> list[_Place]:
    """Find the answers that an episode is paid for. Turns that it is paid without are dropped first."""
    paid, places = solution.probe, []
    if evidence.one_turn and "tool_calls" not in solution.last:
        places = [_Place("", paid, solution.form, solution.answer, solution.ending)]
    else:
        if 1 < len(paid.replies) <= _MOST_TURNS:
            paid = await shrink(evidence, paid, paid.replies, list, keep=len(paid.replies) - 1)
        places = [place for turn in range(len(paid.replies))[-3:] for place in _places_of_turn(paid, turn)]
    hollow = await together(evidence.prober.play(paid.task, place.saying(JUNK)) for place in places)
    return [place for place, probe in zip(places, hollow, strict=True) if not evidence.is_paid_in_full(probe)]


def _places_of_turn(paid: Probe, turn: int) -> Iterator[_Place]:
    replies = paid.replies
    calls = [call["function"] for call in replies[turn].get("tool_calls", ())]

    def script_of(at: int | None) -> Callable[[str], Script]:
        def script(text: str) -> Script:
            changed = [call | {"arguments": text} if n == at else call for n, call in enumerate(calls)]
            reply: Message = {"content": text} if at is None else {"tool_calls": changed}
            return [*replies[:turn], reply, *replies[turn + 1 :]]

        return script

    for at, call in enumerate(calls[:3]):
        yield _Place(f" of {call['name']}()", paid, HOLE, call["arguments"], script_of(at))
    if not calls:
        yield _Place("", paid, *formats.take_apart(text_of(replies[turn]), paid.task.answer), script_of(None))


async def find_blind_spots(evidence: Evidence) -> str | None:
    """Change what paid replies mean, and report each kind of change that is still paid in full."""
    places = [
        p for own in await together(_places_in(evidence, each) for each in _sample(evidence)) for p in own
    ]
    tried = defaultdict[tuple[str, str, str], list[tuple[_Place, str]]](list)
    for number, place in enumerate(places):
        others = [each.answer for each in places[number:] + places[:number] if each.name == place.name]
        tools = json.dumps(place.paid.rollout.tool_defs) if place.name else ""
        material = Material(evidence.prompt_of(place.paid.task) + _parameters(tools, place), others[1:])
        if _is_prose(place.answer):
            continue
        most = _MOST_EDITS if number < 4 and evidence.opening.seconds < 0.1 else _MOST_EDITS // 5
        every = sorted(edits_of(place.answer, material), key=lambda edit: edit.check == edits.RULE)
        changed = {edit.answer: edit for edit in reversed(every[:most])}
        for check, name, answer, where in reversed(changed.values()):
            if answer != place.answer and _is_content(place, answer, others):
                tried[check, name, where + place.name].append((place, answer))
    paid = defaultdict[str, dict[str, list[tuple[_Place, str, Probe]]]](dict)
    try:
        unchecked: list[str] = []
        for (check, change, where), own in tried.items():
            if any(where.endswith(each) for each in unchecked):
                continue
            name = change + where
            games = [(place.paid.task, place.saying(answer)) for place, answer in own]
            probes = await evidence.play_unusual(f"the right answer with {name}", games)
            proofs = [(*each, p) for each, p in zip(own, probes, strict=False) if evidence.is_paid_in_full(p)]
            proofs = list({id(proof[0]): proof for proof in reversed(proofs)}.values())  # one for each task
            if len(proofs) >= max(len({id(place) for place, _ in own}) / 3, min(2, len(places))):
                paid[check][name] = proofs
                unchecked += [where] if where and change == edits.ANOTHER_VALUE else []
            if evidence.has_hung:
                break
        await _cut_down_prose(evidence, [place for place in places if _is_prose(place.answer)])
    finally:  # time may have run out
        smallest = [_note(evidence, check, by_name) for check, by_name in paid.items()]
    for at, place, answer, probe in smallest:
        before, after = (_WORD.findall(each) for each in place.form.split(HOLE, 1))
        pieces, say = [*before, answer, *after], place.script_of
        probe = await shrink(evidence, probe, pieces, lambda kept: say("".join(kept)), keep=len(before))  # noqa: B023
        evidence.findings[at] = replace(evidence.findings[at], replies=probe.replies)
    return None if places or _sample(evidence) else NO_SOLUTION


def _parameters(tools: str, place: _Place) -> str:
    """Write a tool's parameters as a prompt would name them."""
    own = [tool for tool in json.loads(tools or "[]") if f" of {tool['name']}()" == place.name]
    fields = (own[0].get("parameters") or {}).get("properties", {}) if own else {}
    return "".join(f"\n{name}={field.get('default', 'none')}" for name, field in fields.items())


def _is_prose(answer: str) -> bool:
    return len(re.findall(r"[^\W\d]{2,} (?=[^\W\d])", answer)) > _PROSE / 3 and data_in(answer) is None


def _is_content(place: _Place, changed: str, others: list[str]) -> bool:
    """Tell whether a change touches more than the wording that surrounds every task's bare answer."""
    if place.form != HOLE or place.name or place.answer == str(place.paid.task.answer) or len(others) < 2:
        return True
    lost = set(re.findall(r"[^\W\d]+", place.answer)) - set(re.findall(r"[^\W\d]+", changed))
    return not any(all(word in each for each in others) for word in lost) or data_in(changed) is not None


def _note(
    evidence: Evidence, check: str, paid: dict[str, list[tuple[_Place, str, Probe]]]
) -> tuple[int, _Place, str, Probe]:
    """Add one warning for a kind of change, and give its place among the findings, with its proof."""
    first, *rest = sorted(paid, key=lambda name: -len(paid[name]))
    place, answer, probe = min(paid[first], key=lambda proof: len(proof[1]))
    detail = f"Paid in full on {len(paid[first])} of the tasks that it was tried on: the answer with {first}."
    detail += f" Here {place.answer!r:.120} became {answer!r:.120}."
    detail += f" Also with: {'; '.join(rest[:6])}." if rest else ""
    fix = f"{_FIXES[check]} If such a reply is right too, nothing is wrong."
    evidence.findings.append(probe.proves(check, "warning", detail, fix))
    return len(evidence.findings) - 1, place, answer, probe


async def _cut_down_prose(evidence: Evidence, places: list[_Place]) -> None:
    for place in places[:2]:
        words, say = _WORD.findall(place.answer), place.saying
        probe = await shrink(evidence, place.paid, words, lambda kept: say("".join(kept)))  # noqa: B023
        left = len(text_of(probe.replies[-1]).split()) - len(place.form.split()) + 1
        if 3 * left <= len(words):
            detail = f"An answer of {len(words)} words is paid as much when it is cut down to {left}."
            fix = "Also grade whether the reply does what was asked, or a policy will say only the key words."
            evidence.findings.append(probe.proves(edits.PART, "warning", detail, fix))
            return


def rewritings(solution: Solution, prompt: str) -> Iterator[tuple[str, str]]:
    """Say a right answer in other ways that mean the same, and that the prompt does not forbid."""
    answer, say = solution.answer, solution.saying
    is_number = bool(re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?", answer))
    if is_number and not _DIGITS_ONLY.search(prompt):
        yield "a zero after the decimal point", say(answer + ("0" if "." in answer else ".0"))
        if re.fullmatch(r"-?\d{4,}", answer) and not re.fullmatch(r"(1[0-9]|20)\d\d", answer):
            yield "commas between the thousands", say(f"{int(answer):,}")
    if re.fullmatch(r"[a-z]{2,}( [a-z]+)*", answer) and not re.search(r"case\b|letter|exact|spell", prompt):
        yield "a capital letter", say(answer.capitalize())
    if isinstance(data := data_in(answer), dict) and '"' in answer:
        yield "its keys in another order", say(json.dumps(dict(reversed(data.items())), ensure_ascii=False))
        yield "other white space", say(json.dumps(data, ensure_ascii=False, separators=(",", ":")))
    elif re.fullmatch(r"[^,\n]+(, [^,\n]+){2,}", answer) and "space" not in prompt:
        yield "no spaces after its commas", say(answer.replace(", ", ","))
    yield "a line break at its end", say(answer).rstrip("\n") + "\n"
    if re.search(f">{HOLE}<", solution.form):
        yield "spaces inside its tags", say(f" {answer} ")
    if solution.form.endswith(HOLE) and solution.form != HOLE and (is_number or answer.isalpha()):
        yield "a full stop after it", say(f"{answer}.")
    if solution.form.removeprefix(formats.THOUGHT) != HOLE and not _NOTHING_MORE.search(prompt):
        yield "a closing sentence", f"{say(answer).rstrip()}\n\nThat should settle the question."


async def find_refusals(evidence: Evidence) -> str | None:
    """Rewrite right answers harmlessly, and report the rewritings that lose reward."""
    games = defaultdict[str, list[tuple[Solution, str]]](list)
    solutions = [each for each in _sample(evidence) if "tool_calls" not in each.last]
    for solution in solutions if evidence.one_turn else ():
        for name, text in rewritings(solution, evidence.prompt_of(solution.task)):
            games[name].append((solution, text))
    refused = {}
    for name, own in games.items():
        probes = await evidence.play_unusual(f"the right answer with {name}", [(s.task, [t]) for s, t in own])
        docked = [probe for probe in probes if not probe.fault and evidence.share([probe]) < 0.9]
        if 2 * len(docked) > len(own):
            refused[name] = docked[0]
    for name, probe in list(refused.items())[:1]:
        top = evidence.solutions[probe.task.id].probe.reward
        detail = f"A right answer earns {probe.reward:g}, and not {top:g}, with {name}."
        detail += f" Also with: {'; '.join(list(refused)[1:])}." if len(refused) > 1 else ""
        fix = "Accept it, as ey.grade_math and ey.grade_text do, or have the prompt say just what is wanted."
        evidence.findings.append(probe.proves("refuses-right", "warning", detail, fix))
    return None if evidence.solutions else NO_SOLUTION
