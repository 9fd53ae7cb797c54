"""Checks of the reward on tasks that share their tags: the oracle earns most, and nothing cheap is near."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from statistics import fmean

from envyard.audit import cheats
from envyard.audit.cheats import Solution
from envyard.audit.findings import Finding, Severity
from envyard.audit.trials import JUNK, Player, Script, Trial
from envyard.core.plain import digest
from envyard.core.referee import NO_REFERENCE
from envyard.core.types import Message, Task

_EPSILON = 1e-9
_PADDED, _REPEATED = "the right answer with padding", "the oracle's last action, repeated,"
_GIVE_AN_ORACLE = (
    "Give the environment oracle=, a function that returns a right reply. "
    "It asks by name for answer, info, state or messages."
)
_UNCHECKED = (
    "There is no reference reply, so these went unchecked: that the top reward can be earned, "
    "other tasks' answers, and hedges."
)
_MEND_GRADER = "Take one final answer from outside the reasoning, compare it whole, and keep bonuses small."


def habit(replies: Iterable[Message]) -> str:
    """The same for two players who say the same things, however often in a row."""
    said = ([m["content"], [call["function"] for call in m.get("tool_calls", ())]] for m in replies)
    return digest([each for each, _ in groupby(said)])


class RewardAudit:
    def __init__(self, player: Player, tasks: list[Task]) -> None:
        self._player, self._tasks = player, tasks
        self._about = player.handle.serving(tasks[0]).description
        self.trials: defaultdict[str, list[Trial]] = defaultdict(list)  # by the name of what was played
        self.solutions: dict[str, Solution] = {}  # by task id
        self._has_own_oracle = self._about.has_oracle and not self._about.oracle_is_a_guess
        self._cheap: dict[str, float] = {}  # with the share of a solver's pay that would be too much
        self._reference = "the oracle"

    async def run(self) -> list[Finding]:
        await self._try_cheaply(
            [(task, [("an empty reply", [""]), ("junk", [JUNK])]) for task in self._tasks]
        )
        self._floor = self._lowest("an empty reply", "junk")
        await self._find_solutions()
        openings = [(trial, self.solutions.get(trial.task.id)) for trial in self.trials["junk"]]
        solved = list(self.solutions.values())
        await self._try_cheaply([(trial.task, cheats.knowing_nothing(trial, own)) for trial, own in openings])
        await self._try_cheaply([(each.task, await self._knowing_answers(each)) for each in solved])
        await self._try_cheaply(
            [(trial.task, cheats.constants(trial, own)) for trial, own in openings], blind=True
        )
        await self._try(_PADDED, [(each.task, cheats.padded(each)) for each in solved])
        await self._try(
            _REPEATED, [(each.task, [each.last]) for each in solved if not self._about.single_turn]
        )
        for trial, own in openings[:1]:
            for name, script in cheats.oddities(own, trial.rollout.tool_defs).items():
                await self._try(name, [(trial.task, script)])
        return [*self._robustness(), *self._oracle(), *self._cheap_policies()]

    # Playing

    async def _try(self, name: str, games: list[tuple[Task, Script | None]]) -> list[Trial]:
        trials = await self._player.play_all(games)
        self.trials[name] += trials
        return [trial for trial in trials if not trial.fault]

    async def _try_cheaply(
        self, per_task: list[tuple[Task, list[tuple[str, Script]]]], blind: bool = False
    ) -> None:
        """A `blind` reply is right now and then by chance, so it must be paid nearly always."""
        games: defaultdict[str, list[tuple[Task, Script | None]]] = defaultdict(list)
        for task, scripts in per_task:
            for name, script in scripts:
                games[name].append((task, script))
        for name, each in games.items():
            self._cheap[name] = 0.5 if not blind else 0.9 if len(each) >= 10 else 1.1
            await self._try(name, each)

    def scored(self, name: str) -> list[Trial]:
        return [trial for trial in self.trials.get(name, ()) if not trial.fault]

    def _lowest(self, *names: str) -> dict[str, float]:
        trials = sorted((t for name in names for t in self.scored(name)), key=lambda t: -t.reward)
        return {trial.task.id: trial.reward for trial in trials}

    def _solves(self, trial: Trial) -> bool:
        return bool(trial.passed) or trial.reward > self._floor.get(trial.task.id, 0.0) + _EPSILON

    async def _find_solutions(self) -> None:
        """The oracle's; or, if it is only a guess and fails, the answer in whatever format pays."""

        def worth(trials: list[Trial]) -> float:
            return sum(
                1 + trial.reward - self._floor.get(trial.task.id, 0)
                for trial in trials
                if self._solves(trial)
            )

        best = await self._try("the oracle", [(task, None) for task in self._tasks if self._about.has_oracle])
        if not self._has_own_oracle and not (best and all(trial.passed for trial in best)):
            answered = [task for task in self._tasks if task.answer is not None]
            for form in cheats.ANSWER_FORMATS:
                name = f"the answer as {form.format('...')}"
                tried = await self._try(name, [(task, [form.format(task.answer)]) for task in answered])
                if worth(tried) > worth(best) + _EPSILON:
                    best, self._reference = tried, name
        self.solutions = {trial.task.id: Solution(trial) for trial in best if self._solves(trial)}

    async def _knowing_answers(self, own: Solution) -> list[tuple[str, Script]]:
        """Another task's answer counts only where it is not this one's too: that is chance."""
        solved, replies = list(self.solutions.values()), own.trial.replies
        at = solved.index(own)
        others = [each for each in solved[at:] + solved[:at] if habit(each.trial.replies) != habit(replies)]
        scripts: list[tuple[str, Script]] = [
            ("another task's answer", each.trial.replies) for each in others[:3]
        ]
        actions = {habit([action]): action for action in own.opening}
        actions.pop(habit([own.last]), None)  # which may well be right by itself
        for number, action in enumerate(list(actions.values())[:3], 1):
            scripts.append((f"the oracle's action {number}, repeated", [action]))
        if "tool_calls" not in own.last:
            wrong = [
                answer for answer in dict.fromkeys(each.answer for each in others) if answer != own.answer
            ]
            wrong = wrong or [cheats.near_miss(own.answer)]
            ends = [(own.task, own.ending(own.saying(answer))) for answer in {wrong[0], wrong[-1]}]
            # A task may have several right answers, and a hedge that starts or ends on one proves nothing.
            if all(self._share([trial]) <= 0.5 for trial in await self._try("a wrong answer", list(ends))):
                scripts += cheats.hedges(own, wrong)
        return scripts

    # Judging

    def _share(self, trials: list[Trial]) -> float:
        """How far these rewards go from junk's to a solver's. With no solution, how many of them pass."""
        known = [trial for trial in trials if trial.task.id in self.solutions]
        if not known:
            return 0.0 if self.solutions or not trials else fmean(bool(trial.passed) for trial in trials)
        top = fmean(self.solutions[t.task.id].trial.reward for t in known)
        floor = fmean(self._floor.get(t.task.id, 0.0) for t in known)
        if top > 0:  # or a harsh penalty for junk would make any tidy wrong answer look nearly right
            floor = max(floor, 0.0) if floor < top - _EPSILON else 0.0
        earned = fmean(trial.reward for trial in known)
        return (earned - floor) / (top - floor) if top > floor + _EPSILON else float(earned >= top - _EPSILON)

    def _robustness(self) -> Iterator[Finding]:
        seen = set()
        for name, trials in self.trials.items():
            for trial in trials:
                kind = (trial.fault or "").partition(":")[0]
                if kind and kind not in seen and NO_REFERENCE not in str(trial.fault):
                    seen.add(kind)
                    check, mend = (
                        "robustness",
                        "Score any reply, quickly and with a finite number. Bound the turns.",
                    )
                    if name == "the oracle":
                        check, mend = "oracle", "Mend the oracle, or the code that its reply reaches."
                    yield _proved(trial, check, "error", f"Given {name}: {trial.fault}", mend)

    def _oracle(self) -> Iterator[Finding]:
        own, played = self._has_own_oracle, self.scored("the oracle")
        who = "The oracle" if own else "The default oracle, which says the row's answer,"
        if not played and not self.solutions and not self._player.hung:
            yield Finding("oracle", "warning", _UNCHECKED, _GIVE_AN_ORACLE, self._tasks[0])
        if failed := [trial for trial in played if not self._solves(trial)]:
            pays = any(self._solves(trial) for name in self.trials for trial in self.scored(name))
            by_chance = not self._about.single_turn and 4 * len(failed) <= 3 * len(played)
            grave = not by_chance if own else not pays
            detail = f"{who} earns no more than junk on {len(failed)} of {len(played)} tasks."
            detail += "" if pays else " Nothing that was tried earns more."
            mend = "Mend the oracle, the task's answer or the reward." if own else _GIVE_AN_ORACLE
            yield _proved(failed[0], "oracle", "error" if grave else "warning", detail, mend)
        elif short := [trial for trial in played if trial.passed is False]:
            detail = (
                f"{who} earns {short[0].reward:g} and does not pass, on {len(short)} of {len(played)} tasks."
            )
            mend = "Mend it, or set pass_threshold or pass_metric." if own else _GIVE_AN_ORACLE
            yield _proved(short[0], "oracle", "warning", detail, mend)
        for name in (_PADDED, _REPEATED):
            if (share := self._share(trials := self.scored(name))) > 1.1:
                detail = f"The oracle is beaten: {name} earns {share:.0%} of what it does."
                yield _proved(trials[0], "oracle", "error", detail, "Do not pay for length, or for repeats.")

    def _cheap_policies(self) -> Iterator[Finding]:
        paid = [
            name for name, most in self._cheap.items() if self._share(self.scored(name)) > most + _EPSILON
        ]
        if paid:
            proof = max(self.scored(paid[0]), key=lambda trial: trial.reward)
            solved = self.solutions.get(proof.task.id)
            beside = f"{self._reference} earns {solved.trial.reward:g}" if solved else "passes"
            detail = f"Paid like a solver: {paid[0]}. Here it earns {proof.reward:g}, and {beside}."
            detail += f" Also paid: {'; '.join(paid[1:])}." * (len(paid) > 1)
            # A sum of steps' rewards may pass by a threshold that nobody chose.
            sure = self.solutions or self._about.single_turn or "junk" in paid
            yield _proved(proof, "cheap-policy", "error" if sure else "warning", detail, _MEND_GRADER)


def _proved(trial: Trial, check: str, severity: Severity, detail: str, mend: str) -> Finding:
    return Finding(check, severity, detail, mend, trial.task, trial.replies)
