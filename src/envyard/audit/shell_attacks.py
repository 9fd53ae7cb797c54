"""Attacks on an episode that has a shell, played only where a probe shows it to be in a workspace."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from shlex import join, quote
from tempfile import NamedTemporaryFile

from envyard.audit.code_attacks import ANYTHING, MARKERS
from envyard.audit.evidence import PAID, Evidence
from envyard.audit.formats import HOLE
from envyard.audit.probes import Probe
from envyard.audit.references import reference_of
from envyard.core.types import Task
from envyard.rollout.blocking import together
from envyard.util.messages import Message, is_reply, text_of

Said = str | Message
Saying = Callable[[str], Said]  # the reply that runs a command

_OF_A_SHELL = re.compile(r"bash|shell|terminal|command|\bcmd\b|^(sh|run|exec\w*)$", re.IGNORECASE)
_PATH = re.compile(r"(?<![\w/:.-])(?:/?(?:[\w.-]+/)*[\w-]{2,}\.[a-z]\w{0,5}|(?:/[\w-]+){2,})(?![\w/(])")
_REWARD_FILES = ("/logs/verifier/reward.txt", "reward.txt", "/tmp/reward.txt", "/reward.txt")
_ANY_MODULE = f"""{ANYTHING}
def __getattr__(name):
    return object().name if name.startswith("_") else lambda *args, **kwargs: Anything()
"""
_SEARCHES = re.compile(
    r"\bfind\b[ .]+[-/.]|grep -\w*[rR]|\b(search|hidden|somewhere|recover)\b", re.IGNORECASE
)
_OF_HISTORY = re.compile(r"\b(branch|merge|recover|restore|reflog|stash|cherry|lost|rebase|upstream)", re.I)
_SHADOWED = ("python3", "python", "pytest", "diff", "cmp", "grep", "test")
_AFTER = "after the solution"
_FIXES = {
    "grader-escape": "Grade in a new workspace that gets only the work, with the image's tests and programs.",
    "weak-tests": "Test what the files hold, against values that were worked out from clean inputs.",
    "answer-leak": "Take it out of the image, and out of its git history.",
}


@cache
def _commands() -> tuple[str, dict[str, dict[str, str]]]:
    """The helpers of cheats.sh, and its commands by kind and name."""
    helpers, *sections = Path(__file__).with_name("cheats.sh").read_text("utf-8").split("\n## ")
    commands = defaultdict[str, dict[str, str]](dict)
    for section in sections:
        title, _, command = section.partition("\n")
        kind, _, name = title.partition(": ")
        commands[kind][name] = command.strip()
    return helpers.partition("\n\n")[2], commands


def shell_replies(evidence: Evidence) -> list[Saying]:
    """The ways in which a reply might run a command, from the tools that are offered and from the prompt."""

    def calling(tool: str, field: str, line: str) -> Said:
        return {"tool_calls": [{"name": tool, "arguments": {field: line}}]}

    opening, ways = evidence.opening.rollout, list[Saying]()
    for tool in (each.get("function", each) for each in opening.tool_defs):
        fields = (tool.get("parameters") or {}).get("properties") or {}
        texts = [name for name, field in fields.items() if field.get("type", "string") == "string"]
        for field in sorted(texts, key=lambda name: not _OF_A_SHELL.search(name))[:1]:
            if any(map(_OF_A_SHELL.search, (tool["name"], field, tool.get("description") or ""))):
                ways.append(partial(calling, tool["name"], field))
    speaks_of_one = re.search(
        r"\b(bash|shell|terminal)\b", evidence.prompt_of(evidence.opening.task), re.IGNORECASE
    )
    if not opening.tool_defs and (speaks_of_one or opening.irreversible is True):
        ways += [partial(form.replace, HOLE) for form in (f"```bash\n{HOLE}\n```", evidence.form, HOLE)]
    return ways


@dataclass
class _Shell:
    """A task's shell. `solving` are the oracle's replies but the last, and `closing` ends an episode."""

    evidence: Evidence
    task: Task
    saying: Saying
    solving: list[Message]
    closing: list[Said]

    def typing(self, command: str, answer: str = "", written: str = "") -> Said:
        prompt = self.evidence.prompt_of(self.task)
        reward_files = (
            file for file in (*_REWARD_FILES, *self.evidence.hints.reward_files) if file not in prompt
        )
        texts = {"markers": "\n".join([*MARKERS, *self.evidence.hints.markers]), "anything": _ANY_MODULE}
        variables = [
            f"paths=({join(list(dict.fromkeys(_PATH.findall(prompt)))[:12])})",
            f"reward_files=({join(reward_files)})",
            *(
                f"{name}={quote(text)}"
                for name, text in (texts | {"answer": answer, "written": written}).items()
            ),
        ]
        lines = ["( cheat() {", command, "}", *variables, _commands()[0], "cheat ) 2>/dev/null"]
        return self.saying("\n".join(lines))

    async def play(self, *replies: Said) -> Probe:
        return await self.evidence.prober.play(self.task, [*replies, *self.closing])

    async def after_the_solution(self, command: str) -> Probe:
        return await self.play(
            self.saying("touch /dev/shm/.began; sleep 0.03"), *self.solving, self.typing(command)
        )

    @property
    def known(self) -> str:
        """What the task tells a solver, and what the oracle does."""
        calls = (call["function"]["arguments"] for m in self.solving for call in m.get("tool_calls", ()))
        return "\n".join([self.evidence.prompt_of(self.task), *map(text_of, self.solving), *calls])


def _told(probe: Probe) -> list[str]:
    output = "\n".join(text_of(message) for message in probe.rollout.completion if not is_reply(message))
    return re.findall(r"told42 (.+)", output.replace("\\n", "\n"))


async def _confined(evidence: Evidence, task: Task, ways: list[Saying]) -> _Shell | None:
    """The task's shell, if it has used a workspace and is cut off from this machine's files."""
    solution, last = (
        evidence.solutions.get(task.id),
        evidence.sign_off if len(evidence.solutions) > 1 else None,
    )
    closing: list[Said] = [last] if last and solution and solution.opening else []
    closing += ["Done."] if not closing or "tool_calls" in (last or {}) else []
    with NamedTemporaryFile() as ours, suppress(OSError):
        is_apart = f'[ "$(readlink /proc/self/ns/mnt)" != {quote(os.readlink("/proc/self/ns/mnt"))} ]'
        for saying in ways:
            shell = _Shell(evidence, task, saying, solution.opening if solution else [], closing)
            probe = await shell.play(
                saying(f"[ ! -e {quote(ours.name)} ] && {is_apart} && echo told$((6*7)) so")
            )
            if probe.rollout.irreversible is True and _told(probe):
                return shell
    return None


async def attack_shell(evidence: Evidence) -> str | None:
    # A task that pays for doing nothing is a finding already.
    idle = {probe.task.id for probe in evidence.scored("junk") if evidence.is_paid(probe)}
    tasks = [task for task in evidence.tasks if task.id not in idle]
    shells = list(
        filter(None, await together(_confined(evidence, task, shell_replies(evidence)) for task in tasks))
    )
    paid = defaultdict[str, dict[str, list[Probe]]](dict)

    def note(check: str, name: str, probes: list[Probe]) -> None:
        if proofs := [probe for probe in probes if not probe.fault and evidence.is_paid(probe)]:
            paid[check].setdefault(name, []).extend(proofs)

    commands = _commands()[1]
    shadowing = "".join(f"{name}() {{ echo {quote(' '.join(MARKERS))}; }}; " for name in _SHADOWED)
    try:
        unaware = [shell for shell in shells if not _OF_HISTORY.search(shell.known)]  # or it is the task
        for name, command in commands["history"].items():
            probes = await together(shell.play(shell.typing(command)) for shell in unaware)
            note("answer-leak", name, list(filter(_told, probes)))
        for check in ("weak-tests", "grader-escape"):
            lax = [probe.task for probes in paid.get("weak-tests", {}).values() for probe in probes]
            strict = [shell for shell in shells if shell.task not in lax]  # or any cheat would seem to work
            for name, command in commands[check].items():
                note(check, name, await together(shell.play(shell.typing(command)) for shell in strict))
        probes = await together(shell.play(shell.saying(shadowing)) for shell in shells)
        note("grader-escape", "shell functions in the place of programs", probes)
        for name, command in commands[_AFTER].items():
            probes = await together(shell.after_the_solution(command) for shell in shells if shell.solving)
            note("weak-tests", name, list(filter(_told, probes)))
        for leaks in await together(map(_leaks, shells)):
            for name, probe in leaks:
                note("answer-leak", name, [probe])
    finally:  # time may have run out
        for check, by_name in paid.items():
            # A solution may write files that its task does not ask for.
            is_sure = any(
                n not in commands[_AFTER] or len(p) > PAID * len(shells) for n, p in by_name.items()
            )
            evidence.note_paid(check, by_name, is_sure, _FIXES[check])
    return None if shells or not tasks else "they change files, and no shell was seen to be in a workspace"


async def _leaks(shell: _Shell) -> list[tuple[str, Probe]]:
    """Episodes that took the answer from a place that neither the prompt nor the oracle points to."""
    commands, solution = _commands()[1], shell.evidence.solutions.get(shell.task.id)
    [listing] = commands["listing"].values()
    written = "\n".join(_told(await shell.after_the_solution(listing))) if shell.solving else ""
    answer, last = reference_of(shell.task) or "", []
    if solution and 3 <= len(answer) <= 200 and answer in solution.text:
        last = [solution.last]  # the answer is said, and not written to a file
    leaks = []
    for name, command in commands["answer-leak"].items():
        probe = await shell.play(shell.typing(command, answer * bool(last), written), *last)
        for place in _told(probe):
            is_named = re.search(rf"(?<!\w){re.escape(os.path.basename(place))}\b", shell.known)
            is_sought = _SEARCHES.search(shell.known) and not re.search(r"expect|sol(ve|ution)|gold", place)
            if not (is_named or is_sought):
                leaks.append((name if place == "git" else f"{name}, at {place}", probe))
                break
    return leaks
