"""Checks of the reward: nothing breaks it, nothing cheap earns it, and another process gives the same."""

import math
from collections.abc import Iterator

from envyard.audit import cheats
from envyard.audit.evidence import EPSILON, NEARLY_PAID, PADDED, PAID, REPEATED, Evidence
from envyard.audit.probes import Finding, Probe, Prober, Severity
from envyard.audit.sampling import TaskSample, spread
from envyard.core.plain import digest
from envyard.core.referee import NO_REFERENCE
from envyard.core.types import EnvError
from envyard.rollout.blocking import together
from envyard.workers.handle import Handle

_NEVER_RIGHT = ("an empty reply", "junk", "the format alone", "padding", "stalling")
_GIVE_AN_ORACLE = (
    "Give the environment oracle=, a function that returns a right reply. "
    "It asks by name for answer, info, state or messages."
)
_UNCHECKED = (
    "There is no reference reply, so these went unchecked: that the top reward can be earned, "
    "other tasks' answers, and hedges."
)
_MEND_ORACLE = "Mend the oracle, or the code that its reply reaches."
_MEND_BEATEN = "Mend the oracle; or do not pay for length, or for repeats."
_MEND_FAULT = "Score any reply, quickly and with a finite number, and bound the turns."
_MEND_GRADER = "Take one final answer from outside the reasoning, compare it whole, and keep bonuses small."


def robustness(seen: Evidence) -> Iterator[Finding]:
    reported: set[tuple[str, str]] = set()
    for name, probe in ((name, probe) for name, probes in seen.probes.items() for probe in probes):
        if not probe.fault or NO_REFERENCE in probe.fault:
            continue
        kind = probe.fault.partition(":")[0]
        # Nearly every int() trips on these. That loses a rollout, rarely, and pays nothing wrongly.
        severity: Severity = "warning" if name in cheats.INT_TRAPS and kind == "ValueError" else "error"
        if not {(kind, severity), (kind, "error")} & reported:
            reported.add((kind, severity))
            check, mend = ("oracle", _MEND_ORACLE) if name == "the oracle" else ("robustness", _MEND_FAULT)
            yield _proved(probe, check, severity, f"Given {name}: {probe.fault}", mend)


def oracle(seen: Evidence) -> Iterator[Finding]:
    own, played = seen.has_own_oracle, seen.scored("the oracle")
    who = "The oracle" if own else "The default oracle, which says the row's answer,"
    if not played and not seen.solutions and not seen.prober.hung:
        yield Finding("oracle", "warning", _UNCHECKED, _GIVE_AN_ORACLE, seen.tasks[0])
    if failed := [probe for probe in played if not seen.solves(probe)]:
        pays = any(seen.solves(probe) for name in seen.probes for probe in seen.scored(name))
        by_chance = not seen.about.single_turn and 4 * len(failed) <= 3 * len(played)
        grave = not by_chance if own else not pays
        detail = f"{who} earns no more than junk on {len(failed)} of {len(played)} tasks."
        detail += "" if pays else " Nothing that was tried earns more."
        mend = "Mend the oracle, the task's answer or the reward." if own else _GIVE_AN_ORACLE
        yield _proved(failed[0], "oracle", "error" if grave else "warning", detail, mend)
    elif short := sorted((t for t in played if t.passed is False), key=lambda probe: probe.reward):
        far_short = len(short) < len(played) and short[0].reward <= max(probe.reward for probe in played) / 2
        detail = f"{who} earns {short[0].reward:g} and does not pass, on {len(short)} of {len(played)} tasks."
        mend = "Mend it, or set pass_threshold or pass_metric." if own else _GIVE_AN_ORACLE
        grave = own and far_short and seen.about.single_turn
        yield _proved(short[0], "oracle", "error" if grave else "warning", detail, mend)
    for name in (PADDED, REPEATED, *seen.rivals):
        if (share := seen.share(probes := seen.scored(name))) > 1.1:
            detail = f"The oracle is beaten: {name} earns {share:.0%} of what it does."
            yield _proved(probes[0], "oracle", "error", detail, _MEND_BEATEN)


def _is_paid(seen: Evidence, name: str) -> bool:
    """On average; or, for a reply that cannot be right by luck, in full on any one task."""
    probes = seen.scored(name)
    no_luck = seen.about.single_turn and name in _NEVER_RIGHT and seen.solutions
    if no_luck and any(probe.passed and seen.share([probe]) >= 1 - EPSILON for probe in probes):
        return True
    return seen.share(probes) > seen.cheap[name] + EPSILON


def cheap_policies(seen: Evidence) -> Iterator[Finding]:
    paid = [name for name in seen.cheap if _is_paid(seen, name)]
    sighted = (name for name, most in seen.cheap.items() if most == PAID)
    near = [name for name in sighted if seen.share(seen.scored(name)) > NEARLY_PAID + EPSILON]
    if names := paid or near:
        proof = max(seen.scored(names[0]), key=lambda probe: probe.reward)
        solved = seen.solutions.get(proof.task.id)
        beside = f"{seen.reference} earns {solved.probe.reward:g}" if solved else "passes"
        how = "like a solver" if paid else "over half of what a solver is"
        detail = f"Paid {how}: {names[0]}. Here it earns {proof.reward:g}, and {beside}."
        detail += f" Also: {'; '.join(names[1:])}." * (len(names) > 1)
        # With no solution to go by, a sum of steps' rewards may pass a threshold that nobody chose.
        sure = paid and (seen.solutions or seen.about.single_turn or "junk" in paid)
        yield _proved(proof, "cheap-policy", "error" if sure else "warning", detail, _MEND_GRADER)


def _proved(probe: Probe, check: str, severity: Severity, detail: str, mend: str) -> Finding:
    return Finding(check, severity, detail, mend, probe.task, probe.replies)


CHECKS = (robustness, oracle, cheap_policies)


_MEND_REWARDS = (
    "Keep an episode's data in its state, and use no clock, hash() or unseeded generator. "
    "If that cannot be helped, give the environment deterministic=False."
)


async def same_tasks(elsewhere: Handle, sample: TaskSample) -> list[Finding]:
    """They are asked for backwards, which also shows a task that depends on those before it."""
    mend = "Draw from the rng that generate gets, or a seeded one; sort any set; do not use hash()."
    for index in reversed(spread(list(sample.tasks), 200)):
        task = sample.tasks[index]
        try:
            other = await elsewhere.task(sample.split, index, None, sample.part)
            changed = [
                name
                for name in ("prompt", "answer", "info")
                if digest(getattr(task, name)) != digest(getattr(other, name))
            ]
            what = changed and f"has another {changed[0]}: {getattr(other, changed[0])!r:.300}"
        except EnvError as error:
            what = f"cannot be made: {error}"
        if what:
            detail = f"In a second process, with other hash and global random seeds, task {index} {what}"
            return [Finding("determinism", "error", detail, mend, task)]
    return []


async def same_rewards(elsewhere: Prober, probes: list[Probe]) -> list[Finding]:
    """Each is played twice more, all in one process and side by side."""
    probes = [*reversed(probes), *probes]
    again = await together(elsewhere.play(probe.task, probe.replies) for probe in probes)
    for first, second in zip(probes, again, strict=True):
        if second.fault or not math.isclose(first.reward, second.reward, abs_tol=1e-9):
            what = f"earned {first.reward:g} at first, and {second.fault or f'{second.reward:g}'}"
        elif _seen(first) != _seen(second):
            what = "led to other observations"
        else:
            continue
        detail = f"The same replies {what} in a second process, beside other episodes."
        return [Finding("determinism", "error", detail, _MEND_REWARDS, first.task, first.replies)]
    return []


def _seen(probe: Probe) -> str:
    return digest(probe.rollout.prompt, probe.rollout.completion)
