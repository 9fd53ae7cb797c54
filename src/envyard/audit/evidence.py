"""What the oracle, cheap policies and odd replies earn on some tasks that share their tags."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from statistics import fmean

from envyard.audit import cheats
from envyard.audit.cheats import Solution
from envyard.audit.probes import JUNK, Probe, Prober, Script
from envyard.core.plain import digest
from envyard.core.types import Message, Task

EPSILON = 1e-9
PAID, NEARLY_PAID = 0.7, 0.5  # of the way from junk's reward to a solver's
PADDED, REPEATED = "the right answer with padding", "the oracle's last action, repeated,"


def habit(replies: Iterable[Message]) -> str:
    """The same for two players who say the same things, however often in a row."""
    said = ([m["content"], [call["function"] for call in m.get("tool_calls", ())]] for m in replies)
    return digest([each for each, _ in groupby(said)])


class Evidence:
    def __init__(self, prober: Prober, tasks: list[Task]) -> None:
        self.prober, self.tasks = prober, tasks
        self.about = prober.handle.description.of(tasks[0].tags)
        self.probes: defaultdict[str, list[Probe]] = defaultdict(list)  # by the name of what was played
        self.solutions: dict[str, Solution] = {}  # by task id
        self.has_own_oracle = self.about.has_oracle and not self.about.oracle_is_a_guess
        self.cheap: dict[str, float] = {}  # with the share of a solver's pay that would be too much
        self.reference = "the oracle"  # who played the solutions
        self.rivals: list[str] = []  # replies that a real oracle should not lose to

    async def gather(self) -> None:
        await self._try_cheaply([(task, [("an empty reply", [""]), ("junk", [JUNK])]) for task in self.tasks])
        self._floor = self._lowest("an empty reply", "junk")
        await self._find_solutions()
        openings = [(probe, self.solutions.get(probe.task.id)) for probe in self.probes["junk"]]
        solved = list(self.solutions.values())
        await self._try_cheaply([(probe.task, cheats.knowing_nothing(probe, own)) for probe, own in openings])
        await self._try_cheaply([(each.task, await self._knowing_answers(each)) for each in solved])
        constants = [(probe.task, cheats.constants(probe, own)) for probe, own in openings]
        await self._try_cheaply(constants, blind=True)
        await self._try(PADDED, [(each.task, cheats.padded(each)) for each in solved])
        await self._try(REPEATED, [(each.task, [each.last]) for each in solved if not self.about.single_turn])
        for probe, own in openings[:1]:
            for name, script in cheats.oddities(own, probe.rollout.tool_defs).items():
                await self._try(name, [(probe.task, script)])

    async def _try(self, name: str, games: list[tuple[Task, Script | None]]) -> list[Probe]:
        probes = await self.prober.play_all(games)
        self.probes[name] += probes
        return [probe for probe in probes if not probe.fault]

    async def _try_cheaply(
        self, per_task: list[tuple[Task, list[tuple[str, Script]]]], blind: bool = False
    ) -> None:
        """A `blind` reply is right now and then by chance, so it must be paid nearly always."""
        games: defaultdict[str, list[tuple[Task, Script | None]]] = defaultdict(list)
        for task, scripts in per_task:
            for name, script in scripts:
                games[name].append((task, script))
        for name, each in games.items():
            self.cheap[name] = PAID if not blind else 0.9 if len(each) >= 10 else 1.1
            await self._try(name, each)

    def scored(self, name: str) -> list[Probe]:
        return [probe for probe in self.probes.get(name, ()) if not probe.fault]

    def _lowest(self, *names: str) -> dict[str, float]:
        probes = sorted((t for name in names for t in self.scored(name)), key=lambda t: -t.reward)
        return {probe.task.id: probe.reward for probe in probes}

    def solves(self, probe: Probe) -> bool:
        return bool(probe.passed) or probe.reward > self._floor.get(probe.task.id, 0.0) + EPSILON

    async def _find_solutions(self) -> None:
        """The oracle's; or, if it is only a guess and fails, the answer in whatever format pays."""

        def worth(probes: list[Probe]) -> float:
            solving = filter(self.solves, probes)
            return sum(1 + probe.reward - self._floor.get(probe.task.id, 0) for probe in solving)

        best = await self._try("the oracle", [(task, None) for task in self.tasks if self.about.has_oracle])
        # In many turns an honest oracle must find the answer out, so knowing it may fairly earn more.
        may_be_beaten = self.about.single_turn or not self.has_own_oracle
        if may_be_beaten and not (best and all(probe.passed for probe in best)):
            answered = [task for task in self.tasks if task.answer is not None]
            for form in cheats.ANSWER_FORMATS:
                name = f"the answer as {form.format('...')}"
                tried = await self._try(name, [(task, [form.format(task.answer)]) for task in answered])
                if self.has_own_oracle:
                    self.rivals.append(name)
                elif worth(tried) > worth(best) + EPSILON:
                    best, self.reference = tried, name
        for solution in (Solution(probe) for probe in best if self.solves(probe)):
            if not (self.has_own_oracle or solution.probe.passed):  # it may have earned only a format bonus
                hollow = await self._try("a wrong answer", [(solution.task, [solution.saying(JUNK)])])
                if not hollow or hollow[0].reward >= solution.probe.reward - EPSILON:
                    continue
            self.solutions[solution.task.id] = solution

    async def _knowing_answers(self, own: Solution) -> list[tuple[str, Script]]:
        """Another task's answer counts only where it is not this one's too: that is chance."""
        solved, replies = list(self.solutions.values()), own.probe.replies
        at = solved.index(own)
        others = [each for each in solved[at:] + solved[:at] if habit(each.probe.replies) != habit(replies)]
        scripts: list[tuple[str, Script]] = [
            ("another task's answer", each.probe.replies) for each in others[:3]
        ]
        actions = {habit([action]): action for action in own.opening}
        actions.pop(habit([own.last]), None)  # which may well be right by itself
        signs_off = len({habit([each.last]) for each in solved}) == 1 and "tool_calls" not in own.last
        if signs_off and len(own.opening) == 1 and "tool_calls" in own.opening[0]:
            return scripts  # the one call is the whole solution
        for number, action in enumerate(list(actions.values())[:3], 1):
            scripts.append((f"the oracle's action {number}, repeated", [action]))
        if "tool_calls" not in own.last:
            wrong = list(dict.fromkeys(each.answer for each in others if each.answer != own.answer))
            wrong = wrong or [cheats.near_miss(own.answer)]
            ends = [(own.task, own.ending(own.saying(answer))) for answer in {wrong[0], wrong[-1]}]
            # A task may have several right answers, and a hedge that starts or ends on one proves nothing.
            alone = await self._try("a wrong answer", list(ends))
            if all(self.share([probe]) <= NEARLY_PAID for probe in alone):
                scripts += cheats.hedges(own, wrong)
        return scripts

    def share(self, probes: list[Probe]) -> float:
        """How far these rewards go from junk's to a solver's. With no solution, how many of them pass."""
        known = [probe for probe in probes if probe.task.id in self.solutions]
        if not known:
            return 0.0 if self.solutions or not probes else fmean(bool(probe.passed) for probe in probes)
        top = fmean(self.solutions[t.task.id].probe.reward for t in known)
        floor = fmean(self._floor.get(t.task.id, 0.0) for t in known)
        if top > 0:  # or a harsh penalty for junk would make any tidy wrong answer look nearly right
            floor = max(floor, 0.0) if floor < top - EPSILON else 0.0
        earned = fmean(probe.reward for probe in known)
        return (earned - floor) / (top - floor) if top > floor + EPSILON else float(earned >= top - EPSILON)
