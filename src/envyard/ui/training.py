"""A line on standard error for each step and each evaluation of a training run."""

import sys
from datetime import timedelta
from statistics import fmean
from typing import Any

from envyard.ui.summary import figure


class TrainingProgress:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._seconds: list[float] = []

    def show(self, line: dict[str, Any]) -> None:
        told = self._step(line) if "time/step" in line else show_evaluation(line)
        print(f"step {line['step']:>{len(str(self._steps))}}/{self._steps}  {told}", file=sys.stderr)

    def _step(self, line: dict[str, Any]) -> str:
        self._seconds.append(line["time/step"])
        left = timedelta(seconds=round(fmean(self._seconds[-20:]) * (self._steps - line["step"])))
        levels = [value for name, value in line.items() if name.startswith("level/")]
        parts = [
            f"reward {figure(line.get('played/reward'))}",
            f"flat groups {line.get('played/flat_groups', 0):g}/{line.get('played/groups', 0):g}",
            *([f"level {fmean(levels):.3g}"] if levels else []),
            f"{line['time/step']:.1f} s",
            f"time left {left}",
        ]
        return "  ".join(parts)


def show_evaluation(line: dict[str, Any]) -> str:
    errors = f"  errors {line['eval_error_rate']:.0%}" if line.get("eval_error_rate") else ""
    reward, passing = figure(line.get("eval_reward")), figure(line.get("eval_pass_rate"))
    return f"held out: reward {reward}  pass rate {passing}{errors}"
