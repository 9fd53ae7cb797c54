"""Playing cheap replies and the reference on every task that time allows, to find the few that are broken."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from random import Random
from statistics import median

from envyard.audit import formats
from envyard.audit.evidence import EPSILON, Evidence
from envyard.audit.formats import HOLE, Solution
from envyard.audit.probes import JUNK, Finding, Probe, Script
from envyard.audit.sampling import interleaved
from envyard.audit.solutions import solution_of
from envyard.core.referee import NO_REFERENCE
from envyard.core.types import Task
from envyard.rollout.blocking import together

PAYS_JUNK, REFUSED, UNSCORED, SHARED = "pays junk", "refused", "unscored", "shared"
_MOST_PAIRS, _MOST_COMPARED = 20_000, 2000
_FIX = "Fix the grader or these rows, or leave them out: -o writes the other tasks as a list for --tasks."


@dataclass
class Sweep:
    """The tasks of one group, and what was found of each. `evidence` has the group's usual rewards."""

    evidence: Evidence
    tasks: list[Task]
    played: set[str] = field(default_factory=set)
    flaws: defaultdict[str, dict[str, tuple[str, Probe]]] = field(default_factory=lambda: defaultdict(dict))
    _solutions: list[Solution] = field(default_factory=list)

    @property
    def sound(self) -> set[str]:
        return self.played.difference(self.evidence.flawed, *self.flaws.values())

    @property
    def paying_junk(self) -> set[str]:
        """The tasks that pay junk, with any that were attacked, but that the sweep had no time for."""
        unswept: set[str] = set()
        for name in ("junk", "an empty reply"):
            unswept |= {each.task.id for each in self.evidence.scored(name) if self._pays(name, each, None)}
        return (unswept - self.played).union(self.flaws[PAYS_JUNK])

    async def play(self, task: Task) -> None:
        evidence = self.evidence
        reference = await self._reference(task)
        own = await solution_of(evidence, reference) if reference and not reference.fault else None
        scripts: dict[str, Script] = {"an empty reply": [""], "junk": [JUNK]}
        if evidence.one_turn:
            form = own.form if own else evidence.usual_form
            scripts["the format alone"] = [form.replace(HOLE, JUNK)]
            scripts["the format with nothing in it"] = [form.replace(HOLE, "")]
        cheap = {name: await evidence.prober.play(task, script) for name, script in scripts.items()}
        scored = {name: probe for name, probe in cheap.items() if not probe.fault}
        self.played.add(task.id)
        if not scored and not (reference and not reference.fault):
            self.flaws[UNSCORED][task.id] = cheap["junk"].fault or "", cheap["junk"]
            return
        for name, probe in cheap.items():
            if probe.fault and not any(each.fault for each in evidence.probes[name]):
                evidence.probes[name].append(probe)  # which is then reported like any other
                if probe.hung and scored:
                    evidence.usual_seconds[name] = min(each.seconds for each in scored.values())
        top = reference.reward if reference and not reference.fault else None
        if paid := [name for name, probe in scored.items() if self._pays(name, probe, top)]:
            self.flaws[PAYS_JUNK][task.id] = paid[0], scored[paid[0]]
        elif reference and evidence.solutions and evidence.one_turn and not _beats(reference, scored):
            self.flaws[REFUSED][task.id] = "", reference
        elif own and len(self._solutions) < _MOST_COMPARED:
            self._solutions.append(own)

    async def _reference(self, task: Task) -> Probe | None:
        evidence = self.evidence
        if evidence.reading and (text := evidence.reading(task)) is not None:
            return await evidence.prober.play(task, [evidence.form.replace(HOLE, text)])
        if evidence.reading or not evidence.oracle_solves:
            return None
        probe = await evidence.prober.play(task, None)
        return None if NO_REFERENCE in (probe.fault or "") else probe

    def _pays(self, name: str, probe: Probe, top: float | None) -> bool:
        """Tell whether a cheap reply earns what a solver does, and not just its usual bonus."""
        evidence = self.evidence
        usual = [each.reward for each in evidence.scored(name)]
        stands_out = bool(usual) and probe.reward > min(usual) + EPSILON
        if not evidence.solutions:
            is_sure = stands_out or name in ("junk", "an empty reply") or not evidence.is_foreign
            return (
                evidence.has_full_marks(probe)
                and is_sure
                and (stands_out or not evidence.has_unearned_metric)
            )
        usual_top = median(each.probe.reward for each in evidence.solutions.values())
        if not probe.passed or (top is not None and probe.reward < top - EPSILON):
            return False
        return probe.reward >= usual_top - EPSILON or (
            top is not None and probe.reward > median(usual or [top])
        )

    async def swap_answers(self, has_time: Callable[[], bool]) -> None:
        """Give each task the answers of others, and one that is paid to all the rest."""
        solved = [each for each in self._solutions if not formats.is_code(each.answer) and not each.opening]
        pairs = ((own, solved[at - gap]) for gap in range(1, len(solved)) for at, own in enumerate(solved))
        queue: list[tuple[Solution, Solution]] = []
        seen, shared = set[tuple[str, str]](), self.flaws[SHARED]

        async def play(own: Solution, other: Solution) -> None:
            probe = await self.evidence.prober.play(own.task, [other.last])
            if not probe.fault and probe.passed and probe.reward >= own.probe.reward - EPSILON:
                queue.extend((each, other) for each in solved if own.task.id not in shared)
                shared[own.task.id] = other.answer, probe

        while has_time() and len(seen) < _MOST_PAIRS:
            batch = []
            for own, other in chain(iter(lambda: queue.pop() if queue else None, None), pairs):
                if (own.task.id, other.answer) not in seen and not _are_alike(own, other):
                    seen.add((own.task.id, other.answer))
                    batch.append((own, other))
                if len(batch) == 32:
                    break
            if not await together(play(*pair) for pair in batch):
                break


def _beats(reference: Probe, cheap: dict[str, Probe]) -> bool:
    return not reference.fault and all(reference.reward > each.reward + EPSILON for each in cheap.values())


def _are_alike(own: Solution, other: Solution) -> bool:
    """Tell whether another task's answer is this one's too, as far as the text shows."""

    def words(text: object) -> str:
        numbers = re.findall(r"-?\d+|[<>+*/^](?!\\)", re.sub(r"(?<=\d),(?=\d{3})", "", str(text)))
        return " ".join(numbers or re.findall(r"\w+", str(text).lower()))  # a unit may differ

    accepted = [own.answer, *(own.task.answer if isinstance(own.task.answer, list) else ())]
    return words(other.answer) in map(words, accepted) or own.task.answer == other.task.answer is not None


async def sweep_all(sweeps: list[Sweep], at_once: int) -> None:
    """Play the groups' tasks in turn, each group's in a random order, so that a part is a fair sample."""
    shuffled = ([(each, task) for task in Random(0).sample(each.tasks, len(each.tasks))] for each in sweeps)
    waiting = iter(interleaved(shuffled))

    async def work() -> None:
        for sweep, task in waiting:
            if not sweep.evidence.hangs_on_cheap_replies:
                await sweep.play(task)

    await together(work() for _ in range(at_once))


def findings_of(sweeps: list[Sweep]) -> Iterator[Finding]:
    """Report the flawed tasks of one split of one part."""
    total = len({task for sweep in sweeps for task in sweep.played})
    flawed = defaultdict[str, list[tuple[str, Probe]]](list)
    for sweep in sweeps:
        for flaw, proofs in sweep.flaws.items():
            flawed[flaw] += proofs.values()
    for flaw, found in flawed.items():
        if not found:
            continue
        share, evidence = f"{len(found):,} of {total:,} tasks", sweeps[0].evidence
        name = Counter(name for name, _ in found).most_common(1)[0][0]
        probe = next(probe for each, probe in found if each == name)
        if flaw == PAYS_JUNK:
            rollout = probe.rollout  # in a game, doing nothing may win by chance
            is_sure = evidence.one_turn or rollout.irreversible is True or bool(rollout.tool_defs)
            detail = f"{share} pay junk like a solver. Here {name} earns {probe.reward:g}."
            yield probe.proves("cheap-policy", "error" if is_sure else "warning", detail, _FIX, name)
        elif flaw == REFUSED:
            detail = f"The grader refuses the reference on {share}: it earns no more than junk."
            yield probe.proves("oracle", "warning", detail, _FIX, REFUSED)
        elif flaw == UNSCORED and len(found) < total:
            yield probe.proves("tasks", "warning", f"{share} give no reward to any reply: {name}", _FIX, flaw)
        elif flaw == SHARED and len(found) > 1 and not evidence.pays_any_answer:
            detail = f"{share} pay the answer of a different task in full, as when empty results are equal."
            fix = "Compare on data that tells the answers apart. If both are right, nothing is wrong."
            yield probe.proves("shared-answer", "warning", detail, fix)
