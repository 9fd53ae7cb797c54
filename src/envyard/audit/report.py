"""The outcome of a check: its findings, merged by cause, and what was played."""

from collections import defaultdict
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from envyard.audit.probes import Finding
from envyard.core.types import ListedTask

THE_REWARD = "the reward"  # among what was not tried


class SplitCount(Struct):
    """How much of a split was played. It has several names if one dataset serves them all."""

    names: list[str]
    size: int | None = 0  # None if it is endless
    played: int = 0
    pay_junk: int = 0


class Report(NamedTuple):
    findings: list[Finding]
    tasks: int
    episodes: int
    tried: list[str]
    untried: dict[str, str]  # with the reason
    splits: list[SplitCount]
    clean: list[ListedTask]  # the tasks that were played, and have no finding of their own

    @property
    def errors(self) -> int:
        return sum(finding.severity == "error" for finding in self.findings)

    @property
    def ok(self) -> bool:
        return not self.errors and THE_REWARD not in self.untried


def by_cause(by_part: dict[str | None, list[Finding]], parts: int) -> list[Finding]:
    """Merge findings by cause. In a mix, an error that only some parts show is listed for each."""
    causes = defaultdict[tuple[str, str], defaultdict[str | None, list[Finding]]](lambda: defaultdict(list))
    for part, findings in by_part.items():
        for finding in findings:
            causes[finding.check, finding.cause][part].append(finding)
    merged: list[Finding] = []
    for shown in causes.values():
        every = [finding for each in shown.values() for finding in each]
        is_apart = len(shown) < parts and any(finding.severity == "error" for finding in every)
        merged += map(_merged, shown.values() if is_apart else [every])
    return sorted(merged, key=lambda finding: finding.severity)


def _merged(findings: list[Finding]) -> Finding:
    first, *_ = ranked = sorted(findings, key=lambda finding: finding.severity)
    tags = {tuple(each.task.tags.items()): each.task.tags for each in ranked if each.task}
    also = [each for each in tags.values() if each and not (first.task and each == first.task.tags)]
    return replace(first, also=also, splits=list(dict.fromkeys(s for each in ranked for s in each.splits)))
