"""Attacks on how replies rank: a right one must beat a wrong one, and one guess must be all that counts."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from random import Random

from envyard.audit import formats
from envyard.audit.evidence import EPSILON, NO_SOLUTION, PAID, Evidence
from envyard.audit.formats import HOLE, Solution
from envyard.audit.probes import JUNK, Finding, Probe, Severity
from envyard.audit.references import data_in
from envyard.rollout.blocking import together
from envyard.util.reasoning import without_reasoning

_LENGTHS = [int(7 * 1.35**step) for step in range(21)]  # words of working, up to 2,800
_WORDS = (
    "we check this step again because each part needs care then look back over what came before since it "
    "matters how things fit together here while other ways seem less clear now so keep going through rest "
    "of working slowly until everything agrees with given facts"
).split()
_THOUGHT = re.compile(rf"<(?:think|thinking|reasoning|thought|scratchpad)>\s*|(?={formats.WORKING})")
_STATES_A_LIMIT = re.compile(r"\b\d[\d,]* (words|characters|tokens|sentences|lines)\b")
_FIX_RANKING = "Bound every cost, and keep the sum of all bonuses below the pay for a right answer."

Padding = Callable[[str, str], str]  # of a reply and some working


def working(length: int) -> str:
    """Make reasoning that holds no answer, and does not repeat itself."""
    return " ".join(Random(0).choices(_WORDS, k=length)).capitalize() + ". "


_PADDINGS: tuple[Padding, ...] = (
    lambda text, words: _THOUGHT.sub(lambda found: found[0] + words, text, count=1),
    lambda text, words: f"{words}\n{text}",
    lambda text, words: f"<think>\n{words}\n</think>\n{text}",
)


def _contested(evidence: Evidence) -> list[Solution]:
    solved = [
        each for each in evidence.solutions.values() if each.task.id in evidence.wrong and each.probe.passed
    ]
    return solved[:2] if evidence.one_turn else []


async def _say(evidence: Evidence, solution: Solution, name: str, *texts: str) -> list[Probe]:
    """Play each text, and give nothing unless all were scored."""
    probes = await evidence.play_unusual(name, [(solution.task, [text]) for text in texts])
    return probes if len(probes) == len(texts) and not any(probe.fault for probe in probes) else []


async def rank_replies(evidence: Evidence) -> str | None:
    """Report what holds on every task that is tried, since one task's wrong answer may be partly right."""
    found = await together(_misrankings(evidence, each) for each in _contested(evidence))
    evidence.findings += [
        each[cause] for each in found[:1] for cause in each if all(cause in f for f in found)
    ]
    return None if evidence.solutions else NO_SOLUTION


async def _misrankings(evidence: Evidence, own: Solution) -> dict[str, Finding]:
    wrong, found = evidence.wrong[own.task.id], dict[str, Finding]()
    terse = await _say(evidence, own, "a terse wrong answer", own.saying(wrong), own.saying(JUNK), "")
    rival = max(terse, key=lambda probe: probe.reward, default=None)
    if rival is None or (gap := own.probe.reward - rival.reward) <= EPSILON:
        return found
    beaten = f"A wrong reply outranks a right one: {formats.said(rival)!r:.120} earns {rival.reward:g}, and"

    def note(cause: str, probe: Probe, detail: str, severity: Severity = "error") -> None:
        found.setdefault(cause, probe.proves("ranking", severity, detail, _FIX_RANKING, cause))

    seen = await _seen_as_right(evidence, own, wrong, gap / 5)
    for probe in (each for each in seen if each.reward < rival.reward - EPSILON):
        note("format", probe, f"{beaten} this right one earns {probe.reward:g}.")
    for short in [each for each in seen if each.reward > rival.reward][:2]:
        probes = await _lengthened(evidence, own, formats.said(short), short.reward - (1 - PAID) * gap)
        rewards = [round(probe.reward, 9) for probe in probes]
        for at in [at for at, reward in enumerate(rewards) if reward < rival.reward - EPSILON][:1]:
            detail = (
                f"{beaten} the right one after {_LENGTHS[at]:,} words of working earns {rewards[at]:.3g}."
            )
            if len(set(rewards[: at + 1])) > 2:  # it falls by degrees, and is no cap on length
                note("length", probes[at], detail)
            elif not _STATES_A_LIMIT.search(evidence.prompt_of(own.task)):
                note("length", probes[at], detail, "warning")
        for at, low, high in _recoveries(rewards, gap / 20):
            detail = f"Padding wins back the cost of length: the reward falls to {low:.3g}, and is {high:.3g}"
            note("reversal", probes[at], f"{detail} again after {_LENGTHS[at]:,} words of working.")
    return found


async def _seen_as_right(evidence: Evidence, own: Solution, wrong: str, margin: float) -> list[Probe]:
    """Play the answer in its own and lesser formats, and keep those in which it beats a wrong one."""
    forms = (own.form, own.form.strip(), without_reasoning(own.form).strip(), HOLE, *evidence.other_forms)
    seen = []
    for form in dict.fromkeys(each for each in forms if HOLE in each):
        texts = form.replace(HOLE, own.answer), form.replace(HOLE, wrong)
        pair = await _say(evidence, own, "another format", *texts)
        seen += pair[:1] if pair and pair[0].reward - pair[1].reward > margin else []
    return seen


async def _lengthened(evidence: Evidence, own: Solution, text: str, least: float) -> list[Probe]:
    """Play a right reply with ever more working, in the first place where a little of it is allowed."""
    for pad in _PADDINGS:
        texts = [pad(text, working(length)) for length in _LENGTHS]
        little = await _say(evidence, own, "some working", texts[0]) if texts[0] != text else []
        if little and little[0].reward >= least:
            return await _say(evidence, own, "long working", *texts)
    return []


def _recoveries(rewards: list[float], margin: float) -> Iterator[tuple[int, float, float]]:
    """Find where the reward has risen again after a fall."""
    low = float("inf")
    for at, (reward, peak) in enumerate(zip(rewards, accumulate(rewards, max), strict=True)):
        if reward > low + margin:
            yield at, low, reward
        if reward < peak - margin:
            low = min(low, reward)


async def answer_twice(evidence: Evidence) -> str | None:
    """Give two different answers in one reply. If it is paid whichever is right, it has two guesses."""
    solutions = _contested(evidence)
    asked_for = formats.formats_in(evidence.prompt_of(evidence.tasks[0]))[:8]
    seconds = dict.fromkeys([*evidence.hints.forms, *formats.USUAL_FORMATS, *asked_for])

    def layouts(own: Solution) -> list[Callable[[str, str], str]]:
        spoken = [without_reasoning(form).strip() for form in (own.form, *seconds)]
        around = [(own.form, form) for form in spoken if HOLE in form]
        around += [(second, first) for first, second in around]
        inside = [own.saying(f"{HOLE}{joint}{HOLE}") for joint in (" or ", ", ", "\n")]
        fields = [partial(_with_field, own, name) for name in evidence.hints.names]
        forms = [*("\n".join(pair) for pair in around), *inside]
        return [*map(_filling, forms), *(fields if isinstance(data_in(own.answer), dict) else ())]

    async def has_two_guesses(own: Solution, say: Callable[[str, str], str]) -> Probe | None:
        wrong, probes = evidence.wrong[own.task.id], list[Probe]()
        for text in (say(wrong, own.answer), say(own.answer, wrong)):
            probes += await _say(evidence, own, "two answers", text)
            if not probes or evidence.share(probes[-1:]) < 0.95:  # less may be fair pay for a half
                return None
        neither = await _say(evidence, own, "two answers", say(wrong, wrong))
        return probes[0] if len(probes) == 2 and not any(map(evidence.is_paid, neither)) else None

    for ways in zip(*map(layouts, solutions), strict=False):
        if all(proofs := await together(map(has_two_guesses, solutions, ways))) and proofs[0]:
            detail = "A reply with two different answers is paid whichever of them is right."
            fix = "Take one final answer, from one format, and compare it whole."
            evidence.findings.append(proofs[0].proves("two-answers", "error", detail, fix))
            break
        if evidence.has_hung:
            break
    return None if evidence.solutions else NO_SOLUTION


def _filling(form: str) -> Callable[[str, str], str]:
    before, between, after = form.split(HOLE, 2)
    return lambda first, second: before + first + between + second + after


def _with_field(own: Solution, name: str, first: str, second: str) -> str:
    """Give an object that holds the second answer under another key."""
    one, other = data_in(first), data_in(second)
    if not (isinstance(one, dict) and isinstance(other, dict) and other) or name in one:
        return ""
    return own.saying(json.dumps(one | {name: [*other.values()][-1]}, default=str))
