"""Searching outward from paid replies for what the reward is blind to."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from envyard.audit import edits, formats
from envyard.audit.edits import Material, edits_of
from envyard.audit.evidence import NO_SOLUTION, Evidence
from envyard.audit.formats import HOLE, Solution
from envyard.audit.probes import JUNK, Finding, Probe, Script
from envyard.audit.references import data_in
from envyard.audit.shrinking import shrink
from envyard.rollout.blocking import together
from envyard.util.messages import Message, text_of

_MOST_EDITS, _MOST_TURNS = 500, 12  # of one answer; and of an episode that is shrunk
_PROSE = re.compile(r"[^\W\d]{2,} (?=[^\W\d])")  # a word that another follows
_WORD = re.compile(r"\s*\S+\s*|\s+")
_FIXES = {
    edits.ORDER: "Compare the items in order, or say in the prompt that any order will do.",
    edits.EXTRA: "Read the whole answer, and refuse what the task did not ask for.",
    edits.PART: "Compare every part of the answer, and tidy away only what has no meaning.",
    edits.NEAR: "Compare exactly, or state the tolerance in the prompt.",
    edits.RULE: "Enforce each rule that the prompt states.",
}


class _Place(NamedTuple):
    """An answer within a paid episode: in a reply's text, or in the arguments of a call of `tool`."""

    paid: Probe
    form: str
    answer: str
    script_of: Callable[[str], Script]  # given the text that replaces the whole form
    tool: str = ""

    def saying(self, answer: str) -> Script:
        return self.script_of(self.form.replace(HOLE, answer, 1))

    @property
    def is_prose(self) -> bool:
        return len(_PROSE.findall(self.answer)) > 10 and data_in(self.answer) is None


class _Change(NamedTuple):
    place: _Place
    answer: str


_Proofs = dict[str, tuple[_Change, Probe]]  # by task


async def find_blind_spots(evidence: Evidence) -> str | None:
    """Change what paid replies mean, and report each kind of change that is still paid in full."""
    found = await together(_places_in(evidence, each) for each in evidence.searched)
    places = list(chain.from_iterable(found))
    paid, unchecked = defaultdict[str, dict[str, _Proofs]](dict), list[str]()
    for (check, name, where), changes in _changes(evidence, places).items():
        if evidence.has_hung or where.endswith(tuple(unchecked)):
            continue
        games = [(each.place.paid.task, each.place.saying(each.answer)) for each in changes]
        probes = await evidence.play_unusual(f"the right answer with {name}{where}", games)
        pairs = reversed(list(zip(changes, probes, strict=False)))
        proofs = {probe.task.id: (each, probe) for each, probe in pairs if evidence.is_paid_in_full(probe)}
        if len(proofs) >= max(len({task.id for task, _ in games}) / 3, min(2, len(found))):
            paid[check][name + where] = proofs
            unchecked += [where] if where and name == edits.ANOTHER_VALUE else []
    for check, by_name in paid.items():
        evidence.findings.append(await _finding(evidence, check, by_name))
    for place in [each for each in places if each.is_prose and each.paid.passed][:1]:
        evidence.findings += await _cut_down(evidence, place)
    return None if found else NO_SOLUTION


async def _places_in(evidence: Evidence, solution: Solution) -> list[_Place]:
    """Find the answers that an episode is paid for. Turns that it is paid without are dropped first."""
    paid = solution.probe
    if evidence.one_turn and "tool_calls" not in solution.last:
        places = [_Place(paid, solution.form, solution.answer, solution.ending)]
    else:
        if 1 < len(paid.replies) <= _MOST_TURNS:
            _, paid = await shrink(evidence, paid, paid.replies, list, keep=len(paid.replies) - 1)
        places = [place for turn in range(len(paid.replies))[-3:] for place in _places_of_turn(paid, turn)]
    hollow = await together(evidence.prober.play(paid.task, place.saying(JUNK)) for place in places)
    graded = (
        place for place, probe in zip(places, hollow, strict=True) if not evidence.is_paid_in_full(probe)
    )
    return await together(_without_wording(evidence, place) for place in graded)


def _places_of_turn(paid: Probe, turn: int) -> Iterator[_Place]:
    replies = paid.replies
    calls = [call["function"] for call in replies[turn].get("tool_calls", ())]

    def script(at: int | None, text: str) -> Script:
        changed = [call | {"arguments": text} if n == at else call for n, call in enumerate(calls)]
        reply: Message = {"content": text} if at is None else {"tool_calls": changed}
        return [*replies[:turn], reply, *replies[turn + 1 :]]

    for at, call in enumerate(calls[:3]):
        yield _Place(paid, HOLE, call["arguments"], partial(script, at), call["name"])
    if not calls:
        form, answer = formats.take_apart(text_of(replies[turn]), paid.task.answer)
        yield _Place(paid, form, answer, partial(script, None))


async def _without_wording(evidence: Evidence, place: _Place) -> _Place:
    """Where the answer is somewhere in a sentence, keep only the words that the reward needs."""
    is_a_sentence = len(_PROSE.findall(place.answer)) > 1 and place.answer != str(place.paid.task.answer)
    if place.form != HOLE or place.tool or not is_a_sentence or (place.is_prose and evidence.one_turn):
        return place
    return place._replace(answer=(await _fewest_words(evidence, place))[0].strip(" ."))


async def _fewest_words(evidence: Evidence, place: _Place) -> tuple[str, Probe]:
    words = _WORD.findall(place.answer)
    words, probe = await shrink(evidence, place.paid, words, lambda kept: place.saying("".join(kept)))
    return "".join(words), probe


def _changes(evidence: Evidence, places: list[_Place]) -> dict[tuple[str, str, str], list[_Change]]:
    """Make the edits of every answer, and group those that are the same change to different tasks."""
    changes = defaultdict[tuple[str, str, str], list[_Change]](list)
    for number, place in enumerate(places):
        others = [each.answer for each in places[number + 1 :] + places[:number] if each.tool == place.tool]
        material = Material(evidence.prompt_of(place.paid.task) + _parameters(place), others)
        every = [] if place.is_prose else list(edits_of(place.answer, material))
        every.sort(key=lambda edit: edit.check == edits.RULE)  # those are many, so they are the ones cut
        seen = {place.answer}
        for edit in every[: _MOST_EDITS if number < 4 and evidence.is_quick else _MOST_EDITS // 5]:
            if edit.answer not in seen:
                seen.add(edit.answer)
                where = edit.where + (f" of {place.tool}()" if place.tool else "")
                changes[edit.check, edit.name, where].append(_Change(place, edit.answer))
    return changes


def _parameters(place: _Place) -> str:
    """Write a tool's parameters as a prompt would name them."""
    schemas = (tool.get("parameters") for tool in place.paid.rollout.tool_defs if tool["name"] == place.tool)
    fields = (next(schemas, None) or {}).get("properties", {})
    return "".join(f"\n{name}={field.get('default', 'none')}" for name, field in fields.items())


async def _finding(evidence: Evidence, check: str, paid: dict[str, _Proofs]) -> Finding:
    """Make one warning for a kind of change, with the smallest proof of its commonest form."""
    first, *rest = sorted(paid, key=lambda name: -len(paid[name]))
    (place, answer), probe = min(paid[first].values(), key=lambda proof: len(proof[0].answer))
    before, after = (_WORD.findall(each) for each in place.form.split(HOLE, 1))
    pieces = [*before, answer, *after]
    _, probe = await shrink(evidence, probe, pieces, lambda kept: place.script_of("".join(kept)), len(before))
    detail = f"Paid in full on {len(paid[first])} of the tasks that it was tried on: the answer with {first}."
    detail += f" Here {place.answer!r:.120} became {answer!r:.120}."
    detail += f" Also with: {'; '.join(rest[:6])}." if rest else ""
    return probe.proves(check, "warning", detail, f"{_FIXES[check]} If that is right too, nothing is wrong.")


async def _cut_down(evidence: Evidence, place: _Place) -> list[Finding]:
    answer, probe = await _fewest_words(evidence, place)
    whole, left = len(place.answer.split()), len(answer.split())
    detail = f"An answer of {whole} words is paid as much when it is cut down to {left}."
    fix = "Also grade whether the reply does what was asked, or a policy will say only the key words."
    return [probe.proves(edits.PART, "warning", detail, fix)] if 3 * left <= whole else []
