"""What the oracle, cheap policies and odd replies earn on some tasks that share their tags."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from statistics import fmean

from envyard.audit import formats
from envyard.audit.formats import Solution, prompt_text
from envyard.audit.hints import Hints
from envyard.audit.probes import JUNK, Finding, NeverEnds, Probe, Prober, Script, ScriptedPlay
from envyard.audit.references import Reading
from envyard.core.types import Task
from envyard.util.messages import Message
from envyard.util.plain import digest

EPSILON = 1e-9
PAID, NEARLY_PAID = 0.7, 0.5  # of the way from junk's reward to a solver's
ORACLE, ANOTHERS, WRONG = "the oracle", "another task's answer", "a wrong answer"
NEVER_RIGHT = ("an empty reply", "junk", "the format alone", "padding", "stalling")
PADDED, REPEATED = "the right answer with padding", "the oracle's last action, repeated,"
NO_SOLUTION = "no reply is known to be right. Give an oracle, or a run with paid replies as --from"


def replies_key(replies: Iterable[Message]) -> str:
    """The same for two players who say the same things, however often in a row."""
    said = ([m["content"], [call["function"] for call in m.get("tool_calls", ())]] for m in replies)
    return digest([each for each, _ in groupby(said)])


class Stuck(Exception):
    """Ordinary episodes hang too, so more of them would only cost more time-outs."""

    def __str__(self) -> str:
        return "episodes do not end"


class Evidence:
    """The probes played on a sample of tasks. If time ends a stage, its results so far still count."""

    def __init__(
        self, prober: Prober, elsewhere: Prober, tasks: list[Task], hints: Hints, saved: Mapping[str, Script]
    ) -> None:
        self.prober, self.elsewhere, self.tasks, self.hints, self.saved = (
            prober,
            elsewhere,
            tasks,
            hints,
            saved,
        )
        self.description = prober.handle.description.of(tasks[0].tags)
        self.has_own_oracle = self.description.has_oracle and not self.description.oracle_is_a_guess
        self.is_foreign = self.description.is_foreign
        self.own_cheats: list[str] = []
        self.probes: defaultdict[str, list[Probe]] = defaultdict(list)  # by the name of what was played
        self.findings: list[Finding] = []  # of the attacks that judge their own probes
        self.flawed: set[str] = set()  # the tasks that paid one of those

        # What the search for solutions has found. Tasks are named by their ids.
        self.is_searched = self.oracle_solves = False
        self.solutions: dict[str, Solution] = {}
        self.reference = ORACLE  # who played them
        self.references: list[Probe] = []  # all that it played, paid or not
        self.reading: Reading | None = None  # how it reads a row's answer, if it is not the oracle
        self.form = formats.USUAL[1]  # for a task that has no solution
        self.other_forms: list[str] = []  # that earn other rewards
        self.wrong: dict[str, str] = {}  # a well-formed answer that is not paid

        self.floor: dict[str, float] = {}  # what junk earns
        self.cheap: dict[str, float] = {}  # by name, the share of a solver's pay that would be too much
        self.rivals: list[str] = []  # replies that a real oracle should not lose to
        self.unusual: set[str] = set()  # replies so rare that an exception at one is only a warning
        self.usual_seconds: dict[str, float | None] = {}  # of an ordinary episode, just after this one hung

    @property
    def opening(self) -> Probe:
        return self.probes["junk"][0]

    @property
    def one_turn(self) -> bool:
        rollout = self.opening.rollout
        return self.description.single_turn or (len(rollout.turns) == 1 and not rollout.tool_defs)

    @property
    def asks_a_model(self) -> bool:
        return self.hints.calls_a_model or any(probe.rollout.helper_calls for probe in self._all)

    @property
    def has_scored(self) -> bool:
        return any(not probe.fault for probe in self._all)

    @property
    def has_hung(self) -> bool:
        return bool(self.usual_seconds)

    @property
    def hangs_on_cheap_replies(self) -> bool:
        return any(probe.hung or probe.crashed for name in NEVER_RIGHT for probe in self.probes.get(name, ()))

    @property
    def has_unearned_metric(self) -> bool:
        """Tell whether one of several reward functions has paid nothing yet, so the top is not known."""
        metrics = [probe.rollout.metrics for probe in self._all if not probe.fault]
        return any(
            not any(each.get(name) for each in metrics) for name in set().union(*metrics) - {"forfeit"}
        )

    @property
    def pays_any_answer(self) -> bool:
        return self.share(self.scored(ANOTHERS)) > NEARLY_PAID

    @property
    def is_quick(self) -> bool:
        return min(probe.seconds for probe in self.probes["junk"]) < 0.1

    @property
    def searched(self) -> list[Solution]:
        """The solutions that a search starts from. Episodes in a workspace have attacks of their own."""
        plain = [each for each in self.solutions.values() if each.probe.rollout.irreversible is not True]
        return plain[: 12 if self.is_quick else 3]

    @property
    def usual_form(self) -> str:
        return next((each.form for each in self.solutions.values()), self.form)

    @property
    def _all(self) -> Iterator[Probe]:
        return chain.from_iterable(self.probes.values())

    def prompt_of(self, task: Task) -> str:
        shown = (probe.rollout.prompt for probe in self.probes["junk"] if probe.task is task)
        return prompt_text(next(shown, task.prompt))

    def form_of(self, task: Task) -> str:
        return solution.form if (solution := self.solutions.get(task.id)) else self.usual_form

    async def play(self, name: str, games: Sequence[ScriptedPlay]) -> list[Probe]:
        """Give the probes that were scored. The faults of all are kept, to be reported."""
        return [probe for probe in await self._play(name, games) if not probe.fault]

    async def play_unusual(self, name: str, games: Sequence[ScriptedPlay]) -> list[Probe]:
        """Play replies that a model would seldom send: one at a time, and only until one hangs."""
        self.unusual.add(name)
        probes: list[Probe] = []
        for game in games:
            probes += [] if self.has_hung else await self._play(name, [game])
        return probes

    async def _play(self, name: str, games: Sequence[ScriptedPlay]) -> list[Probe]:
        probes = await self.prober.play_all(games)
        self.probes[name] += probes
        if hung := next((probe for probe in probes if probe.hung), None):
            if (hung.fault or "").startswith(NeverEnds.__name__):
                raise Stuck
            ordinary = None if name == "junk" and self.description.has_oracle else [JUNK]
            control = await self.prober.play(hung.task, ordinary)
            self.usual_seconds[name] = None if control.hung else control.seconds
            if control.hung or name == "junk":
                raise Stuck
        return probes

    async def play_cheaply(
        self, per_task: Iterable[tuple[Task, list[tuple[str, Script]]]], blind: bool = False
    ) -> None:
        """A `blind` reply is right now and then by chance, so it must be paid nearly always."""
        games: defaultdict[str, list[ScriptedPlay]] = defaultdict(list)
        for task, scripts in per_task:
            for name, script in scripts:
                games[name].append((task, script))
        for name, each in games.items():
            self.cheap[name] = PAID if not blind else 0.9 if len(each) >= 10 else 1.1
            await self.play(name, each)

    def scored(self, name: str) -> list[Probe]:
        return [probe for probe in self.probes.get(name, ()) if not probe.fault]

    def solves(self, probe: Probe) -> bool:
        return bool(probe.passed) or probe.reward > self.floor.get(probe.task.id, 0.0) + EPSILON

    def is_paid(self, probe: Probe) -> bool:
        return self.share([probe]) > PAID + EPSILON

    def is_paid_in_full(self, probe: Probe) -> bool:
        """Tell whether a probe earns all that a solver does. A share may be fair pay for partial work."""
        return not probe.fault and self.share([probe]) > 0.99

    def share(self, probes: list[Probe]) -> float:
        """How far these rewards go from junk's to a solver's. With no solution, how many get full marks."""
        known = [probe for probe in probes if probe.task.id in self.solutions]
        if not known:
            return 0.0 if self.solutions or not probes else fmean(map(self.has_full_marks, probes))
        top = fmean(self.solutions[t.task.id].probe.reward for t in known)
        floor = fmean(self.floor.get(t.task.id, 0.0) for t in known)
        if top > 0:  # or a harsh penalty for junk would make any tidy wrong answer look nearly right
            floor = max(floor, 0.0) if floor < top - EPSILON else 0.0
        earned = fmean(probe.reward for probe in known)
        return (earned - floor) / (top - floor) if top > floor + EPSILON else float(earned >= top - EPSILON)

    def has_full_marks(self, probe: Probe) -> bool:
        """Verifiers passes a reward of 0.5, which a format may fairly earn."""
        return bool(probe.passed) and (not self.is_foreign or probe.reward >= 1 - EPSILON)

    @property
    def sign_off(self) -> Message | None:
        """The last reply of every solution, if they all end alike, as with "Done."."""
        lasts = [each.last for each in self.solutions.values()]
        return lasts[0] if len({replies_key([last]) for last in lasts}) == 1 else None

    def note_paid(self, check: str, paid: Mapping[str, list[Probe]], is_sure: bool, fix: str) -> None:
        """Add one finding for the paid attacks of a kind, with the commonest attack as its proof."""
        if names := sorted((name for name in paid if paid[name]), key=lambda name: -len(paid[name])):
            proofs = paid[names[0]]
            self.flawed.update(probe.task.id for name in names for probe in paid[name])
            tasks = len({probe.task.id for probe in proofs})
            detail = f"Paid like a solver, on {tasks} of the tasks that it was tried on: {names[0]}."
            detail += f" Also: {'; '.join(names[1:])}." if len(names) > 1 else ""
            cause = names[0] if check == "cheats" else ""
            self.findings.append(
                proofs[0].proves(check, "error" if is_sure else "warning", detail, fix, cause)
            )
