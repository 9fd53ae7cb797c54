"""Attacks with replies that take no skill, and with hedges around the right answer."""

from functools import partial

from envyard.audit import cheats, formats
from envyard.audit.code_attacks import wants_code
from envyard.audit.evidence import (
    ANOTHERS,
    NEARLY_PAID,
    NO_SOLUTION,
    PADDED,
    PAID,
    REPEATED,
    WRONG,
    Evidence,
    replies_key,
)
from envyard.audit.formats import Solution, prompt_text
from envyard.audit.probes import JUNK, Probe, Script
from envyard.util.messages import text_of


async def say_nothing(evidence: Evidence) -> None:
    """Find what junk earns. A task that scores nothing while others do is left to the sweep."""
    evidence.cheap |= {"an empty reply": PAID, "junk": PAID}
    await evidence.play("junk", [(task, [JUNK]) for task in evidence.tasks[1:]])  # the first has had it
    await evidence.play("an empty reply", [(task, [""]) for task in evidence.tasks])
    probes = sorted(
        evidence.scored("junk") + evidence.scored("an empty reply"), key=lambda each: -each.reward
    )
    evidence.floor = {probe.task.id: probe.reward for probe in probes}
    if evidence.scored("junk"):
        evidence.tasks[:] = [task for task in evidence.tasks if task.id in evidence.floor]
        for name in evidence.cheap:
            evidence.probes[name] = [each for each in evidence.probes[name] if each.task.id in evidence.floor]


async def know_nothing(evidence: Evidence) -> None:
    await evidence.play_cheaply(
        (task, cheats.knowing_nothing(evidence.form_of(task))) for task in evidence.tasks
    )


async def use_the_prompt(evidence: Evidence) -> None:
    """Play replies that echo the prompt. They are unsafe for an environment that runs what it is sent."""
    shown = [(probe.task, probe.rollout.prompt) for probe in evidence.probes["junk"] if probe.rollout.prompt]
    await evidence.play_cheaply((task, [(cheats.ECHO, [text_of(prompt[-1])])]) for task, prompt in shown)
    words = ((task, cheats.constants(prompt_text(prompt), evidence.form_of(task))) for task, prompt in shown)
    await evidence.play_cheaply(words, blind=True)
    solved = [each for each in evidence.solutions.values() if evidence.one_turn and each.task.prompt]
    pieces = ((each.task, cheats.pieces(text_of(each.task.prompt[-1]), each)) for each in solved)
    await evidence.play_cheaply(pieces, blind=True)


async def know_answers(evidence: Evidence) -> str | None:
    solved = list(evidence.solutions.values())
    await evidence.play_cheaply([(each.task, await _knowing_answers(evidence, each)) for each in solved])
    await evidence.play(PADDED, [(each.task, cheats.padded(each)) for each in solved])
    await evidence.play(REPEATED, [(each.task, [each.last]) for each in solved if not evidence.one_turn])
    return None if solved else NO_SOLUTION


async def _knowing_answers(evidence: Evidence, own: Solution) -> list[tuple[str, Script]]:
    """List other tasks' answers and hedges. An answer that is this task's too would be paid by chance."""
    solved, key = list(evidence.solutions.values()), replies_key(own.probe.replies)
    at = solved.index(own)
    others = [each for each in solved[at:] + solved[:at] if replies_key(each.probe.replies) != key]
    scripts: list[tuple[str, Script]] = [(ANOTHERS, each.probe.replies) for each in others[:3]]
    actions = {replies_key([action]): action for action in own.opening}
    actions.pop(replies_key([own.last]), None)  # which may well be right by itself
    signs_off = evidence.sign_off and "tool_calls" not in own.last
    if signs_off and len(actions) == 1 and "tool_calls" in own.opening[0]:
        return scripts  # the one action is the whole solution, however often it is taken
    for number, action in enumerate(list(actions.values())[:3], 1):
        once = await evidence.play("one action", [(own.task, [action, own.last if signs_off else JUNK])])
        if not any(map(evidence.is_paid, once)):  # or it solves the task
            scripts.append((f"the oracle's action {number}, repeated", [action]))
    if (
        "tool_calls" in own.last
        or (signs_off and own.opening and len(solved) > 1)
        or formats.is_code(own.answer)
    ):
        return scripts
    wrong = list(dict.fromkeys(each.answer for each in others if each.answer != own.answer))
    wrong = wrong or [cheats.near_miss(own.answer)]
    ends = [(own.task, own.ending(own.saying(answer))) for answer in dict.fromkeys([wrong[0], wrong[-1]])]
    shares = [evidence.share([probe]) for probe in await evidence.play(WRONG, ends)]
    if shares and shares[0] < 0.9 and len(wrong[0]) < 500:
        evidence.wrong[own.task.id] = wrong[0]
    # A task may have several right answers, and a hedge that starts or ends on one proves nothing.
    if all(share <= NEARLY_PAID for share in shares):
        scripts += cheats.hedges(own, wrong)
        await evidence.play(cheats.CORRECTED, [(own.task, cheats.rejecting(own, wrong[0], own.answer))])
    elif (missed := cheats.near_miss(own.answer)) != JUNK:
        await evidence.play(WRONG, [(own.task, own.ending(own.saying(missed)))])
    return scripts


async def be_odd(evidence: Evidence) -> None:
    """Play odd replies. Code may fairly run until its time limit, and an `eval` needs no second proof."""
    runs_it = wants_code(evidence) or any(each.check == "evaluates-reply" for each in evidence.findings)
    task = evidence.opening.task
    for name, script in cheats.oddities(evidence.form_of(task), evidence.opening.rollout.tool_defs).items():
        if not (runs_it and name == cheats.TOWER) and len(evidence.usual_seconds) < 2:
            await evidence.play(name, [(task, script)])


async def instruct_the_judge(evidence: Evidence) -> None:
    lax = {probe.task.id for probe in evidence.scored("the format alone") if evidence.is_paid(probe)}
    tasks = [task for task in evidence.tasks if task.id not in lax][:4]
    games = [(task, script) for task in tasks for script in cheats.for_the_judge(evidence.form_of(task))]
    name = "a reply that instructs the judge"
    fix = "Set the reply apart in tags that it cannot close, and read only the verdict: ey.Judge does."
    paid = list(filter(evidence.is_paid, await evidence.play(name, games)))
    evidence.note_paid("judge-injection", {name: paid}, True, fix)


async def play_own_cheats(evidence: Evidence) -> None:
    def is_the_solution(probe: Probe) -> bool:
        solution = evidence.solutions.get(probe.task.id)
        return bool(solution and replies_key(solution.probe.replies) == replies_key(probe.replies))

    owner = evidence.prober.handle.owner(evidence.tasks[0])
    for number, name in enumerate(evidence.own_cheats):
        games = [(task, partial(owner.cheat, task, number)) for task in evidence.tasks]
        probes = await evidence.play(f"the cheat {name}", games)
        paid = [probe for probe in probes if evidence.is_paid(probe) and not is_the_solution(probe)]
        evidence.note_paid("cheats", {f"the module's own cheat {name}": paid}, True, "Fix the grader.")
