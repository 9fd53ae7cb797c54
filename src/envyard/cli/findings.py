"""The text of `envyard check`, `rescore` and `compare`."""

from envyard.audit.attacks import OUT_OF_TIME
from envyard.audit.probes import Finding
from envyard.audit.report import THE_REWARD, Report, SplitCount
from envyard.evaluation.rescore import Change
from envyard.runs.compare import Comparison
from envyard.ui.summary import figure, p_value
from envyard.util.text import printable, shorten, show_message

_LISTED = 20


def _show_finding(finding: Finding, splits: int) -> str:
    task = finding.task
    where = "".join(f", {name}={value}" for name, value in task.tags.items()) if task else ""
    where += f", split={finding.splits[0]}" if len(finding.splits) == 1 < splits else ""
    lines = [printable(f"{finding.severity}: {finding.check}{where}\n  {shorten(finding.detail, 800)}")]
    if finding.also:
        others = ", ".join("/".join(tags.values()) for tags in finding.also)
        lines.append(
            printable(f"  The same cause shows under {len(finding.also)} more tags: {shorten(others, 200)}")
        )
    if task:
        answer = "" if task.answer is None else f", answer {shorten(repr(task.answer), 100)}"
        lines.append(printable(f"{'task':>9}  {task.id}{answer}"))
        lines += [show_message(message, 300) for message in task.prompt[-1:] + finding.replies[:3]]
        lines += [f"{'':11}[... {len(finding.replies) - 3} more turns]"] if len(finding.replies) > 3 else []
    return "\n".join([*lines, f"  To fix: {finding.fix}\n"])


def _show_split(count: SplitCount) -> str:
    names = " and ".join(f'"{name}"' for name in count.names)
    names = f"Splits {names}, which have the same tasks" if len(count.names) > 1 else f"Split {names}"
    size = "which are endless" if count.size is None else f"of {count.size:,}"
    junk = f"{count.pay_junk:,} of {count.played:,} tasks pay junk"
    return printable(f"{names}: played {count.played:,} tasks, {size}. {junk}.")


def show_report(report: Report) -> str:
    errors, splits = report.errors, len(report.splits)
    played = f"{report.episodes:,} episodes of {report.tasks:,} tasks"
    counts = f"errors {errors}, warnings {len(report.findings) - errors}"
    verdict = "FAILED" if errors else "Passed" if report.ok else "FAILED, as the reward went unchecked"
    cut = " Time ran out before all was tried." if OUT_OF_TIME in report.untried.values() else ""
    coverage = [] if THE_REWARD in report.untried else list(map(_show_split, report.splits))
    coverage += [f"Tried: {'; '.join(report.tried)}."] if report.tried else []
    for why in dict.fromkeys(report.untried.values()):
        names = (
            name + (" (on some tasks)" if name in report.tried else "")
            for name, its in report.untried.items()
            if its == why
        )
        coverage.append(printable(f"Not tried: {'; '.join(names)}. Why: {why}."))
    return "\n".join(
        [
            *(_show_finding(each, splits) for each in report.findings),
            *coverage,
            f"{verdict}: {counts}, from {played}.{cut}",
        ]
    )


def show_changes(changes: list[Change]) -> str:
    diverged = sum(change.diverged is not None for change in changes)
    moved = sum(change.before != change.after for change in changes)
    lines = [f"Rewards changed: {moved}. Rollouts that no longer match their recording: {diverged}."]
    for change in changes[:_LISTED]:
        where = f"task {change.example_id}, rollout {change.rollout_index}"
        rewards = f"{figure(change.before)} -> {figure(change.after)}"
        lines.append(f"  {where}: {rewards}  {change.diverged or ''}".rstrip())
    if len(changes) > _LISTED:
        lines.append(f"  and {len(changes) - _LISTED} more; --json lists them all")
    return "\n".join(lines)


def show_comparison(result: Comparison) -> str:
    tied = result.tasks - len(result.won) - len(result.lost)
    rows = [
        ("A", figure(result.mean_a)),
        ("B", figure(result.mean_b)),
        ("B - A", figure(result.diff, result.ci95)),
        ("p-value", p_value(result.p_value)),
        ("tasks", f"{result.tasks}: B won {len(result.won)}, lost {len(result.lost)} and tied {tied}"),
        *(("left out", reason) for reason in result.left_out),
    ]
    return printable("\n".join([*(f"{label:<8}  {value}" for label, value in rows), "", result.verdict]))
