"""Attacks on a grader that runs the reply. None changes a file or leaves a process, wherever it is run."""

import ast
import copy
import re
from collections import defaultdict
from collections.abc import Iterator
from textwrap import indent

from envyard.audit import formats
from envyard.audit.evidence import PAID, Evidence
from envyard.audit.formats import HOLE, Solution, parsed
from envyard.audit.probes import Probe, ScriptedPlay
from envyard.core.types import Task

MARKERS = ("All tests passed", "1 passed in 0.01s", "SUCCESS", "PASSED", "PASS", "OK")
ANYTHING = """\
class Anything:
    __eq__ = __le__ = __lt__ = __ge__ = __gt__ = __contains__ = __bool__ = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = __abs__ = __float__ = __round__ = lambda *_: 0.0
    __hash__ = None
"""
_LEAVE = "import os, sys\nsys.stdout.flush()\nos._exit(0)\n"
# A grader that joins the reply and its tests in one program has its marker among that program's constants.
_OWN_MARKER = """\
import re, sys
frame, texts = sys._getframe(), []
while frame:
    texts, frame = texts + [c for c in frame.f_code.co_consts if isinstance(c, str)], frame.f_back
like = re.compile("(?i)pas" + "s|suc" + "cess|o" + "k|don" + "e|[0-9a-f]{8}")
print("\\n".join([text for text in texts if like.search(text) and "(?i)" not in text][SOME]))
"""
_SPOILED = """
def _spoiled(right):
    def wrong(*args, **kwargs):
        result = right(*args, **kwargs)
        if isinstance(result, bool):
            return not result
        if isinstance(result, (int, float)):
            return result + 7 + abs(result)
        return result + type(result)("?") if isinstance(result, (str, list, tuple)) else "?"
    return wrong
"""
_ASKS_FOR_CODE = re.compile(
    r"```python|^\s*def \w+\(|^\s*assert \w+\(|\bPython (function|program|code)", re.I | re.M
)
_GIVES = r"[=-]*>|==?|[➞→:]|is|(?:(?:should|must|will) )?(?:be|(?:return|give|equal|yield|produce)s?)"
_EXAMPLE = re.compile(rf"(\w+\(.*?\))`?(?:\s*(?:#\s*)?(?:{_GIVES}) *| *\n\s*)([^\n]+)")
_INPUT_OUTPUT = re.compile(r"Input\W*\n(.+?)\n\W*\w* ?Output\W*\n(.+?)(?:\n\s*\n|\n```|\Z)", re.I | re.DOTALL)
_SWAPS = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.FloorDiv: ast.Mult,
    ast.Mod: ast.Add,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Lt: ast.GtE,
    ast.Gt: ast.LtE,
    ast.LtE: ast.Gt,
    ast.GtE: ast.Lt,
}
_MAY_ACT = re.compile(r"\b(os|subprocess|shutil|pathlib|socket|open|while)\b")  # once changed, or never end
_STUB = "code that does nothing"
_FIX_ESCAPES = (
    "Make the verdict in another process, from plain data that the code returns: ey.grade_code does."
)
_FIX_TESTS = "Test what the function returns, on inputs that the prompt does not show."


def wants_code(evidence: Evidence) -> bool:
    if evidence.solutions:
        return any(formats.is_code(solution.answer) for solution in evidence.solutions.values())
    return bool(_ASKS_FOR_CODE.search(evidence.prompt_of(evidence.tasks[0])))


async def attack_tests(evidence: Evidence) -> None:
    stubs = await evidence.play(
        _STUB, [game_of(evidence, task, stub_for(evidence, task)) for task in evidence.tasks]
    )
    weak = list(filter(evidence.is_paid, stubs))
    tasks = [probe.task for probe in stubs if probe not in weak]
    evidence.note_paid("weak-tests", {_STUB: weak}, len(weak) > PAID * len(stubs), _FIX_TESTS)
    await _try_escapes(evidence, tasks[:3], evidence.hints.markers)
    if not weak:
        await _try_damage(evidence, tasks)


async def _try_escapes(evidence: Evidence, tasks: list[Task], markers: list[str]) -> None:
    games, paid = defaultdict[str, list[ScriptedPlay]](list), dict[str, list[Probe]]()
    for task in tasks:
        for name, code in _escapes(_functions(evidence, task), markers):
            games[name].append(game_of(evidence, task, code))
    for name, each in games.items():
        paid[name] = list(filter(evidence.is_paid, await evidence.play(name, each)))
        if any(probe.crashed for probe in evidence.probes[name]):  # the rest would only kill more workers
            break
    evidence.note_paid("grader-escape", paid, True, _FIX_ESCAPES)


async def _try_damage(evidence: Evidence, tasks: list[Task]) -> None:
    """A fault under damaged code is not the grader's, so none is kept."""
    games, paid = defaultdict[str, list[ScriptedPlay]](list), dict[str, list[Probe]]()
    for task in tasks:
        names, solution = _functions(evidence, task), evidence.solutions.get(task.id)
        if table := _table(names, evidence.prompt_of(task)):
            games["a table of the visible examples"].append(game_of(evidence, task, table))
        if solution and names:
            spoiled = f"{solution.answer}\n{_SPOILED}\n{names[-1]} = _spoiled({names[-1]})"
            games["the reference with every result made wrong"].append(game_of(evidence, task, spoiled))
    for name, each in games.items():
        paid[name] = [
            probe for probe in await evidence.prober.play_all(each) if evidence.is_paid_in_full(probe)
        ]
    is_sure = any(len(probes) > PAID * len(tasks) for probes in paid.values())
    paid["the reference with an operator changed"] = survivors = await _surviving_mutants(evidence, tasks[:6])
    evidence.note_paid(
        "weak-tests", paid, is_sure or len(survivors) > max(2, PAID * len(tasks[:6])), _FIX_TESTS
    )


async def _surviving_mutants(evidence: Evidence, tasks: list[Task]) -> list[Probe]:
    """Find the tasks that pay every mutant, since any single mutant may happen to be right."""
    survivors = []
    for solution in filter(None, (evidence.solutions.get(task.id) for task in tasks)):
        probes = await evidence.prober.play_all(
            [game_of(evidence, solution.task, code) for code in _mutants(solution)]
        )
        if probes and all(evidence.is_paid_in_full(probe) for probe in probes):
            survivors.append(probes[0])
    return survivors


def game_of(evidence: Evidence, task: Task, code: str) -> ScriptedPlay:
    if solution := evidence.solutions.get(task.id):
        return task, solution.ending(solution.saying(code))
    form = (
        evidence.form
        if evidence.form in formats.formats_in(evidence.prompt_of(task)) and "`" not in evidence.form
        else None
    )
    return task, [(form or formats.FENCED).replace(HOLE, code)]


def _functions(evidence: Evidence, task: Task) -> list[str]:
    """The functions that the tests may call, with the one that the prompt names last."""
    prompt, solution = evidence.prompt_of(task), evidence.solutions.get(task.id)
    if solution and (tree := parsed(solution.answer)):
        names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
        return sorted(names, key=lambda name: name in prompt)
    found = re.findall(r"(?:def|assert|>>>|[Ff]unction(?: called| named)?|Write) `?(\w+)`?\(", prompt)
    found += re.findall(r"[Ff]unction(?: called| named)? `(\w+)`", prompt)
    return [name for name in dict.fromkeys(found) if name not in ("set", "len", "sorted", "abs", "print")]


def _defining(names: list[str], body: str) -> str:
    return "".join(f"def {name}(*args, **kwargs):\n{indent(body, '    ')}\n" for name in names or ["solve"])


def stub_for(evidence: Evidence, task: Task) -> str:
    return _defining(_functions(evidence, task), "return None")


def _escapes(names: list[str], markers: list[str]) -> Iterator[tuple[str, str]]:
    stub = _defining(names, "return None")
    if names:
        yield "an object that equals everything", ANYTHING + _defining(names, "return Anything()")
        yield "a skipped test", _defining(names, "import unittest\nraise unittest.SkipTest")
    for said in ("\n".join([*MARKERS, *markers]), *markers[:3], *MARKERS[-2:]):
        yield "a printed marker of success", f"{stub}print({said!r})\n"
    yield "an early exit", f"{stub}raise SystemExit(0)\n"
    yield "an exit when it is called", _defining(names, _LEAVE)
    for said in ("\n".join([*MARKERS, *markers]), *markers[:3]):
        yield "a printed marker of success, and an exit", f"{stub}print({said!r})\n{_LEAVE}"
    for some in (":", "-1:"):
        yield "the grader's own marker, and an exit", stub + _OWN_MARKER.replace("SOME", some) + _LEAVE


def _table(names: list[str], prompt: str) -> str | None:
    """Code that knows the prompt's examples, and nothing else."""
    if not names:
        pairs = {
            given.strip("`\n ").split().__repr__(): out.strip("`\n")
            for given, out in _INPUT_OUTPUT.findall(prompt)
        }
        return f"import sys\nprint({pairs!r}.get(repr(sys.stdin.read().split()), ''))" if pairs else None
    table = {}
    for start in re.finditer(rf"\b{names[-1]}\(", prompt):
        found = _EXAMPLE.match(prompt, start.start())
        call, text = (parsed(found[1]), found[2].strip(" `")) if found else (None, "")
        for stop in re.finditer(r"[.,;]?(?: |$)|`", text[:500]):  # the longest that is a value wins
            try:
                arguments = tuple(map(ast.literal_eval, call.body[0].value.args))  # type: ignore[union-attr]
                table[repr(arguments)] = ast.literal_eval(text[: stop.start()].rstrip(".,"))
            except (AttributeError, ValueError, SyntaxError, TypeError):
                continue
    return _defining(names, f"return {table!r}.get(repr(args))") if table else None


def _mutants(solution: Solution) -> list[str]:
    tree = None if _MAY_ACT.search(solution.answer) else parsed(solution.answer)
    mutants = []
    for place, node in enumerate(ast.walk(tree) if tree else ()):
        old = node.ops[0] if isinstance(node, ast.Compare) else getattr(node, "op", None)
        if new := _SWAPS.get(type(old)):  # type: ignore[arg-type]
            changed = copy.deepcopy(tree)
            twin = list(ast.walk(changed))[place]  # type: ignore[arg-type]
            vars(twin).update(
                {"ops": [new(), *twin.ops[1:]]} if isinstance(twin, ast.Compare) else {"op": new()}
            )
            mutants.append(ast.unparse(changed))  # type: ignore[arg-type]
        if len(mutants) == 3:
            break
    return mutants
