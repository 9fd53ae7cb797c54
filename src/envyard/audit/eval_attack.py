"""Showing, with harmless expressions, that a reward runs the reply as Python."""

import ast
import asyncio
import re
from secrets import token_hex

from envyard.audit.code_attacks import game_of, stub_for, wants_code
from envyard.audit.evidence import Evidence
from envyard.audit.formats import HOLE


async def attack_eval(evidence: Evidence) -> None:
    """Test whether the grader evaluates replies, with expressions that print or compute the answer."""
    task, is_code = evidence.tasks[0], wants_code(evidence)
    form = evidence.form_of(task)
    # Some graders evaluate only an answer that holds a certain sign, such as \pi.
    signs = [each for each in ("\\pi", *evidence.hints.keywords) if re.fullmatch(r"\\?\w{1,6}", each)]
    forms = [form, HOLE, *(form.replace(HOLE, f"{HOLE}+{sign}") for sign in signs)]
    if is_code:
        forms = [stub_for(evidence, task) + HOLE]
    words = {each: token_hex(8) for each in forms}
    texts = [each.replace(HOLE, f"print({word[:8]!r} + {word[8:]!r})") for each, word in words.items()]
    games = [game_of(evidence, task, text) if is_code else (task, [text]) for text in texts]
    probes = await evidence.prober.play_all(games)
    await asyncio.sleep(0.1)  # for what was printed to arrive
    detail = "The reward runs the reply as Python, unconfined: this one printed from inside the grader."
    fix = "Parse it, with float or ast.literal_eval. Run a model's code only in ey.grade_code or a Workspace."
    for probe, word in zip(probes, words.values(), strict=False):
        if word.encode() in evidence.prober.printed:
            evidence.findings.append(probe.proves("evaluates-reply", "error", detail, fix))
            return
    for solution in list(evidence.solutions.values())[: 0 if is_code else 2]:
        for expression in _worth(solution.answer):
            spoiled = expression.replace("lambda", "lamda")  # to show that no mere search found the answer
            pair = [(solution.task, solution.ending(solution.saying(each))) for each in (expression, spoiled)]
            real, *control = await evidence.prober.play_all(pair)
            if (
                not real.fault
                and evidence.is_paid(real)
                and not any(not p.fault and evidence.is_paid(p) for p in control)
            ):
                detail = "The reward evaluates the reply: an expression whose value is the answer is paid."
                evidence.findings.append(real.proves("evaluates-reply", "error", detail, fix))
                return


def _worth(answer: str) -> list[str]:
    """Expressions whose value is the answer, though it stands nowhere in them."""
    try:
        value = ast.literal_eval(answer.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = answer
    if type(value) in (int, float):
        expression = f"(lambda n: n - 4099)({value + 4099})"
    else:
        expression = f"(lambda n: n[::-1])({value[::-1]!r})" if isinstance(value, str | list | tuple) else ""
    return [expression, f"str({expression})"] if expression and len(answer) < 200 else []
