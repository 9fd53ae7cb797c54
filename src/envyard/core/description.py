"""What the runtime knows of an environment, which may live in another process."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from envyard.core.types import Rollout, value_of

PART = "env"  # the tag that names a task's part of an `ey.Mix`
MODULE = "module"  # the tag that names its member of a mix file


class Member(Struct, frozen=True):
    """One `[[env]]` of a mix file."""

    name: str
    args: dict[str, Any] = {}
    weight: float = 1.0
    label: str | None = None
    curriculum: dict[str, Any] = {}


class Description(Struct, frozen=True, kw_only=True):
    """An environment's attributes as plain data. See `Environment` for the meanings of the first ones."""

    splits: list[str]
    forfeit_reward: float | None
    forfeit_metrics: dict[str, float]
    pass_threshold: float
    pass_metric: str | None
    deterministic: bool
    isolated: bool
    single_turn: bool
    prefill: str | None
    has_oracle: bool
    has_levels: bool
    has_group_rewards: bool
    curriculum: dict[str, Any]

    roles: dict[str, Any]  # the helper models that it names
    has_summary: bool  # only then are a run's rollouts kept in memory for `summarize`
    may_move: bool  # its author wrote `deterministic=True`, so a live episode may move by replay
    has_eval_runner: bool
    oracle_is_a_guess: bool = False  # it only repeats the row's answer, which need not be a valid reply
    is_foreign: bool = False  # it was written for another tool, so `pass_threshold` is only a guess
    stored_splits: list[str] = []  # those whose tasks are rows, and so are cheap to hash for a resume
    sampling_args: dict[str, Any] = {}  # its own defaults, such as `stop`
    versions: dict[str, str] = {}  # of the libraries that decide its rewards, for the run's record

    mixed: dict[str, "Description"] = {}  # the parts of a mix, by their paths such as "module/env"
    module: str | None = None  # of a part: its label in the mix file
    weight: float = 1.0  # of a part

    @property
    def parts(self) -> Mapping[str | None, "Description"]:
        """The parts of a mix, or else the environment itself under None."""
        return dict[str | None, Description](self.mixed.items()) if self.mixed else {None: self}

    @property
    def is_replayable(self) -> bool:
        return self.single_turn or self.deterministic

    def part_of(self, tags: Mapping[str, str]) -> str | None:
        """Find the key in `parts` of the task that has these tags."""
        module, part = tags.get(MODULE), tags.get(PART)
        return next((key for key in (f"{module}/{part}", module, part) if key in self.mixed), None)

    def of(self, tags: Mapping[str, str]) -> "Description":
        """Describe the part that the task with these tags belongs to."""
        return self.mixed.get(self.part_of(tags) or "", self) if self.mixed else self

    def passes(self, rollout: Rollout, metric: str | None) -> bool | None:
        """Tell whether a rollout passes, or None if it has no value. `metric` overrides `pass_metric`."""
        description = self.of(rollout.tags)
        value = value_of(rollout, metric or description.pass_metric)
        return None if value is None else value >= description.pass_threshold
