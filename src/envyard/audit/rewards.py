"""Checks of the reward: nothing breaks it, the oracle earns the most, and nothing cheap comes near."""

from collections.abc import Iterator

from envyard.audit import cheats
from envyard.audit.evidence import EPSILON, NEARLY_PAID, PADDED, PAID, REPEATED, Evidence
from envyard.audit.findings import Finding, Severity
from envyard.audit.trials import Trial
from envyard.core.referee import NO_REFERENCE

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
    for name, trial in ((name, trial) for name, trials in seen.trials.items() for trial in trials):
        if not trial.fault or NO_REFERENCE in trial.fault:
            continue
        kind = trial.fault.partition(":")[0]
        # Nearly every int() trips on these. That loses a rollout, rarely, and pays nothing wrongly.
        severity: Severity = "warning" if name in cheats.INT_TRAPS and kind == "ValueError" else "error"
        if not {(kind, severity), (kind, "error")} & reported:
            reported.add((kind, severity))
            check, mend = ("oracle", _MEND_ORACLE) if name == "the oracle" else ("robustness", _MEND_FAULT)
            yield _proved(trial, check, severity, f"Given {name}: {trial.fault}", mend)


def oracle(seen: Evidence) -> Iterator[Finding]:
    own, played = seen.has_own_oracle, seen.scored("the oracle")
    who = "The oracle" if own else "The default oracle, which says the row's answer,"
    if not played and not seen.solutions and not seen.player.hung:
        yield Finding("oracle", "warning", _UNCHECKED, _GIVE_AN_ORACLE, seen.tasks[0])
    if failed := [trial for trial in played if not seen.solves(trial)]:
        pays = any(seen.solves(trial) for name in seen.trials for trial in seen.scored(name))
        by_chance = not seen.about.single_turn and 4 * len(failed) <= 3 * len(played)
        grave = not by_chance if own else not pays
        detail = f"{who} earns no more than junk on {len(failed)} of {len(played)} tasks."
        detail += "" if pays else " Nothing that was tried earns more."
        mend = "Mend the oracle, the task's answer or the reward." if own else _GIVE_AN_ORACLE
        yield _proved(failed[0], "oracle", "error" if grave else "warning", detail, mend)
    elif short := sorted((t for t in played if t.passed is False), key=lambda trial: trial.reward):
        far_short = len(short) < len(played) and short[0].reward <= max(trial.reward for trial in played) / 2
        detail = f"{who} earns {short[0].reward:g} and does not pass, on {len(short)} of {len(played)} tasks."
        mend = "Mend it, or set pass_threshold or pass_metric." if own else _GIVE_AN_ORACLE
        grave = own and far_short and seen.about.single_turn
        yield _proved(short[0], "oracle", "error" if grave else "warning", detail, mend)
    for name in (PADDED, REPEATED, *seen.rivals):
        if (share := seen.share(trials := seen.scored(name))) > 1.1:
            detail = f"The oracle is beaten: {name} earns {share:.0%} of what it does."
            yield _proved(trials[0], "oracle", "error", detail, _MEND_BEATEN)


def _is_paid(seen: Evidence, name: str) -> bool:
    """On average; or, for a reply that cannot be right by luck, in full on any one task."""
    trials = seen.scored(name)
    no_luck = seen.about.single_turn and name in _NEVER_RIGHT and seen.solutions
    if no_luck and any(trial.passed and seen.share([trial]) >= 1 - EPSILON for trial in trials):
        return True
    return seen.share(trials) > seen.cheap[name] + EPSILON


def cheap_policies(seen: Evidence) -> Iterator[Finding]:
    paid = [name for name in seen.cheap if _is_paid(seen, name)]
    sighted = (name for name, most in seen.cheap.items() if most == PAID)
    near = [name for name in sighted if seen.share(seen.scored(name)) > NEARLY_PAID + EPSILON]
    if names := paid or near:
        proof = max(seen.scored(names[0]), key=lambda trial: trial.reward)
        solved = seen.solutions.get(proof.task.id)
        beside = f"{seen.reference} earns {solved.trial.reward:g}" if solved else "passes"
        how = "like a solver" if paid else "over half of what a solver is"
        detail = f"Paid {how}: {names[0]}. Here it earns {proof.reward:g}, and {beside}."
        detail += f" Also: {'; '.join(names[1:])}." * (len(names) > 1)
        # With no solution to go by, a sum of steps' rewards may pass a threshold that nobody chose.
        sure = paid and (seen.solutions or seen.about.single_turn or "junk" in paid)
        yield _proved(proof, "cheap-policy", "error" if sure else "warning", detail, _MEND_GRADER)


def _proved(trial: Trial, check: str, severity: Severity, detail: str, mend: str) -> Finding:
    return Finding(check, severity, detail, mend, trial.task, trial.replies)


CHECKS = (robustness, oracle, cheap_policies)
