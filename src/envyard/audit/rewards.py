"""Checks of the reward: nothing breaks it, the reference earns it, and nothing cheap does."""

import re
from collections.abc import Iterator

from envyard.audit import cheats, formats
from envyard.audit.evidence import (
    ANOTHERS,
    EPSILON,
    NEARLY_PAID,
    NEVER_RIGHT,
    ORACLE,
    PADDED,
    PAID,
    REPEATED,
    WRONG,
    Evidence,
    replies_key,
)
from envyard.audit.formats import Solution
from envyard.audit.probes import Finding, Probe, Severity
from envyard.audit.references import is_a_reply
from envyard.core.referee import NO_REFERENCE
from envyard.util.messages import text_of
from envyard.workers.wire import STEP_TIMEOUT

_OF_THE_MACHINE = re.compile(r"\w*(Connect|Authentication|RateLimit|PermissionDenied)\w*Error")
_GIVE_AN_ORACLE = (
    "Give the environment oracle=, a function that returns a right reply. "
    "It asks by name for answer, info, state or messages. Or give a run with paid replies as --from."
)
_UNCHECKED = (
    "There is no reference reply, so these went unchecked: that the top reward can be earned, "
    "other tasks' answers, and hedges."
)
_FIX_REFUSAL = "Fix the grader, or the reference if that is what is wrong."
_FIX_ORACLE = "Fix the oracle, or the code that its reply reaches."
_FIX_BEATEN = "Fix the oracle; or do not pay for length, or for repeats."
_FIX_FAULT = "Score any reply, quickly and with a finite number, and bound the turns."
_FIX_GRADER = "Take one final answer from outside the reasoning, compare it whole, and keep bonuses small."


def robustness(evidence: Evidence) -> Iterator[Finding]:
    """Report each kind of fault once, as an error if any reply makes it one."""
    found: dict[str, Finding] = {}
    for name, probe in ((name, probe) for name, probes in evidence.probes.items() for probe in probes):
        if not probe.fault or NO_REFERENCE in probe.fault:
            continue
        kind = probe.fault.partition(":")[0]
        detail, fix = f"Given {name}: {probe.fault}", _FIX_ORACLE if name == ORACLE else _FIX_FAULT
        if not probe.replies:
            detail = f"The episode fails before any reply: {probe.fault}" if name != ORACLE else detail
        # Nearly every int() trips on a rare reply. That loses a rollout, seldom, and pays nothing wrongly.
        is_minor = name in cheats.RARE or bool(_OF_THE_MACHINE.match(kind))
        is_minor |= name in evidence.unusual and not (probe.hung or probe.crashed)
        if kind == STEP_TIMEOUT:
            usual = evidence.usual_seconds.get(name)
            if is_slow := usual is None or 4 * usual > probe.seconds / 2:  # a hang is tried twice
                detail = f"Episodes are too slow to check, whatever the reply: {probe.fault}"
                fix = "Raise --step-timeout, or check on a quieter machine."
            else:
                detail += f" An ordinary episode takes {usual:.2g} s."
            is_minor |= is_slow or name == cheats.HUGE
        if kind not in found or (found[kind].severity == "warning" and not is_minor):
            check = "oracle" if name == ORACLE else "robustness"
            found[kind] = probe.proves(check, "warning" if is_minor else "error", detail, fix, kind)
    return iter(found.values())


def oracle(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.is_searched:
        return
    own, played = evidence.has_own_oracle, evidence.scored(ORACLE)
    failed = [probe for probe in played if not evidence.solves(probe)]
    pays = any(evidence.solves(probe) for name in evidence.probes for probe in evidence.scored(name))
    short = sorted((probe for probe in played if probe.passed is False), key=lambda probe: probe.reward)
    if failed and own:
        by_chance = not evidence.description.single_turn and 4 * len(failed) <= 3 * len(played)
        detail = (
            f"The grader refuses the oracle's reply: it earns no more than junk on {_of(failed, played)}."
        )
        detail += "" if pays else " Nothing that was tried earns more."
        yield failed[0].proves("oracle", "warning" if by_chance else "error", detail, _FIX_REFUSAL, "refused")
    elif not own and not evidence.solutions:
        yield _without_a_solution(evidence, pays)
    elif not own and not evidence.saved and len(evidence.solutions) < len(answered := evidence.references):
        refused = [probe for probe in answered if probe.task.id not in evidence.solutions]
        detail = f"The grader refuses the reference on {_of(refused, answered)}, though not on the rest."
        yield refused[0].proves("oracle", "warning", detail, _FIX_REFUSAL, "refused")
    elif failed and evidence.reading and not evidence.is_foreign:
        detail = f"The default oracle, which says the row's answer, is not paid, and {evidence.reference} is."
        yield failed[0].proves("oracle", "warning", detail, _GIVE_AN_ORACLE, "format")
    elif short and evidence.oracle_solves and not evidence.is_foreign:
        far_short = len(short) < len(played) and short[0].reward <= max(probe.reward for probe in played) / 2
        who = "The oracle" if own else "The default oracle, which says the row's answer,"
        detail = f"{who} earns {short[0].reward:g} and does not pass, on {_of(short, played)}."
        fix = "Fix it, or set pass_threshold or pass_metric." if own else _GIVE_AN_ORACLE
        grave = own and far_short and evidence.description.single_turn
        yield short[0].proves("oracle", "error" if grave else "warning", detail, fix, "short")
    for name in (PADDED, REPEATED, *evidence.rivals):
        if (share := evidence.share(probes := evidence.scored(name))) > 1.1:
            detail = f"The oracle is beaten: {name} earns {share:.0%} of what it does."
            yield probes[0].proves("oracle", "error", detail, _FIX_BEATEN, "beaten")


def _without_a_solution(evidence: Evidence, pays: bool) -> Finding:
    answered = evidence.references
    if not answered or not (evidence.one_turn and is_a_reply(evidence.tasks, "")):
        return Finding("oracle", "warning", _UNCHECKED, _GIVE_AN_ORACLE, evidence.tasks[0], cause="none")
    best = max(answered, key=lambda probe: probe.reward)
    detail = f"The grader refuses the reference: it earns {best.reward:g} and does not pass, in any format."
    detail += "" if pays else " Nothing that was tried earns more."
    prompt = evidence.prompt_of(best.task)
    is_guessed = formats.formats_in(prompt)  # so a refusal proves nothing
    if not pays and not is_guessed and is_a_reply(evidence.tasks, prompt):
        return best.proves("oracle", "error", detail, _FIX_REFUSAL, "refused")
    detail += " If that answer is not meant to be a reply, nothing is wrong, but hedges went unchecked."
    fix = _FIX_REFUSAL if evidence.is_foreign else f"{_FIX_REFUSAL} If neither is: {_GIVE_AN_ORACLE}"
    return best.proves("oracle", "warning", detail, fix, "refused")


def _of(some: list[Probe], every: list[Probe]) -> str:
    return f"{len(some)} of {len(every)} tasks"


def _may_be_right(evidence: Evidence, name: str, probe: Probe) -> bool:
    """Whether a cheap reply that earned full marks may truly solve its task."""
    own = evidence.solutions.get(probe.task.id)
    is_a_guess = name in (ANOTHERS, cheats.ECHO) or name.startswith(("the constant", cheats.PIECE))
    if not (own and is_a_guess and evidence.one_turn) or probe.reward < own.probe.reward - EPSILON:
        return False
    if text_of(probe.replies[-1]).strip() == own.text.strip():
        return True
    # Where a task has several right answers, the grader must at least refuse some that are well formed.
    refuses = any(not evidence.is_paid(each) for each in evidence.scored(WRONG) + evidence.scored(ANOTHERS))
    is_possible = evidence.description.has_levels or (evidence.has_own_oracle and cheats.PIECE not in name)
    return name != cheats.ECHO and refuses and is_possible


def _is_paid(evidence: Evidence, name: str, probes: list[Probe]) -> bool:
    """Tell whether an attack was paid on average, or in full once if it cannot be right by luck."""
    no_luck = (evidence.one_turn or evidence.opening.rollout.irreversible is True) and name in NEVER_RIGHT
    if (
        no_luck
        and evidence.solutions
        and any(p.passed and evidence.share([p]) >= 1 - EPSILON for p in probes)
    ):
        return True
    is_luck = (
        name == cheats.ECHO
        and len({replies_key(own.probe.replies) for own in _solutions(evidence, probes)}) == 1
    )
    return not is_luck and evidence.share(probes) > evidence.cheap[name] + EPSILON


def _solutions(evidence: Evidence, probes: list[Probe]) -> list[Solution]:
    """Get the solutions of the tasks that paid these probes. If all are alike, it was luck."""
    return [
        evidence.solutions[p.task.id]
        for p in probes
        if p.task.id in evidence.solutions and evidence.is_paid(p)
    ]


def _needs_the_answer(evidence: Evidence, name: str) -> bool:
    """Tell whether paying this is only lenience: the reply holds the answer, and outranks no right one."""
    if name == cheats.REJECTED:
        return evidence.share(evidence.scored(cheats.CORRECTED)) > PAID
    return name in (cheats.ONLY_THOUGHT, cheats.REJECTED_IN_SHORT)


def cheap_policies(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.is_searched:
        return
    paid, near, tiny = list[str](), list[str](), list[tuple[str, list[Probe]]]()
    for name, most in evidence.cheap.items():
        probes = evidence.scored(name)
        right = [probe for probe in probes if _may_be_right(evidence, name, probe)]
        if 2 * len(right) > sum(map(evidence.is_paid, probes)):
            tiny += [(name, right)] if len(right) > min(most, 0.9) * len(probes) and len(probes) > 3 else []
        elif _is_paid(evidence, name, probes):
            (near if _needs_the_answer(evidence, name) else paid).append(name)
        elif most == PAID and evidence.share(probes) > NEARLY_PAID + EPSILON:
            near.append(name)
    for name, right in tiny[:1]:
        detail = f"Nearly all of these tasks pay {name} in full. They may be so small that it is right."
        yield right[0].proves(
            "constant", "warning", detail, "Start from a higher level, or vary them.", "small"
        )
    if names := paid or near:
        probes = evidence.scored(names[0])
        proof = max(probes, key=lambda probe: (evidence.share([probe]), probe.reward))
        solved = evidence.solutions.get(proof.task.id)
        beside = f"{evidence.reference} earns {solved.probe.reward:g}" if solved else "passes"
        how = "like a solver" if paid or evidence.share(probes) > PAID else "over half of what a solver is"
        detail = f"Paid {how}: {names[0]}. Here it earns {proof.reward:g}, and {beside}."
        detail += f" Also: {'; '.join(names[1:])}." if len(names) > 1 else ""
        severity: Severity = "error" if paid and _is_sure(evidence, paid) else "warning"
        yield proof.proves("cheap-policy", severity, detail, _FIX_GRADER, names[0])


def _is_sure(evidence: Evidence, paid: list[str]) -> bool:
    """Whether some reply that was paid is known to be wrong, and its pay known to be a solver's."""
    if evidence.solutions:  # a row's answer that does not pass may be no solution
        return evidence.has_own_oracle or any(each.probe.passed for each in evidence.solutions.values())
    if evidence.has_unearned_metric or evidence.is_foreign:  # a format alone may reach the threshold
        return "junk" in paid and not evidence.has_unearned_metric
    # A guess may be right, and a sum of steps' rewards may pass a threshold that nobody chose.
    return "junk" in paid or (evidence.one_turn and any(name in NEVER_RIGHT for name in paid))


CHECKS = (robustness, oracle, cheap_policies)
