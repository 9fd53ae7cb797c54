"""What the runtime knows of an environment, which may live in another process."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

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


class Part(Struct, frozen=True):
    """What the parts of a mix need not have in common."""

    weight: float
    has_levels: bool
    curriculum: dict[str, Any]
    forfeit_metrics: dict[str, float]
    has_group_rewards: bool


class Description(Struct, frozen=True):
    """An environment's attributes as plain data. See `Environment` for their meanings."""

    parts: dict[str | None, Part]  # under None, an environment that is no mix
    has_summary: bool
    may_move: bool
    has_eval_runner: bool
    oracle_is_a_guess: bool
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
    roles: dict[str, Any] = {}  # the model tables that it names
    sampling_args: dict[str, Any] = {}  # its own defaults, such as `stop`
    versions: dict[str, str] = {}  # of the libraries that decide its rewards, for the run's record
    members: dict[str, "Description"] = {}  # of a mix file

    @property
    def is_replayable(self) -> bool:
        return self.single_turn or self.deterministic

    def of(self, tags: Mapping[str, str]) -> "Description":
        """What holds for the task with these tags. In a mix, that is up to its own member and part."""
        about = self.members.get(tags.get(MODULE, ""), self)
        if part := about.parts.get(tags.get(PART, "")):
            return replace(
                about, forfeit_metrics=part.forfeit_metrics, has_group_rewards=part.has_group_rewards
            )
        return about

    def passes(self, rollout: Rollout, metric: str | None) -> bool | None:
        """None if that is undefined. `metric` overrides the environment's own choice."""
        about = self.of(rollout.tags)
        value = value_of(rollout, metric or about.pass_metric)
        return None if value is None else value >= about.pass_threshold
