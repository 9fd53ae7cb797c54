"""What an evaluation gives back."""

from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from shlex import quote

from envyard.core.errors import UsageError
from envyard.core.types import Rollout
from envyard.runs.store import Results
from envyard.runs.summary import Summary


@dataclass
class Run:
    """`path` is None if it was not saved. `sample` is a scored rollout, and `first_error` a failed one."""

    summary: Summary
    path: Path | None
    sample: Rollout | None = field(default=None, repr=False)
    first_error: Rollout | None = field(default=None, repr=False)
    _rollouts: list[Rollout] | None = field(default=None, repr=False)

    @property
    def rollouts(self) -> list[Rollout]:
        """The run's rollouts, by task and then by rollout index."""
        if self._rollouts is None and self.path:
            with closing(Results(self.path)) as results:
                self._rollouts = list(results)
        return self._rollouts or []


class RunStopped(UsageError):
    """A run ended early. `run` has what was finished, and can be resumed if it was saved."""

    def __init__(self, reason: str, run: Run) -> None:
        super().__init__(f"{reason} {how_to_resume('eval', run.path)}" if run.path else reason)
        self.run = run


def how_to_resume(command: str, folder: Path) -> str:
    return f"To go on: envyard {command} --resume {quote(str(folder))}"
