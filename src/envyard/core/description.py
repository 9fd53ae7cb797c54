"""What the runtime knows of an environment, which may live in another process."""

from typing import Any

from msgspec import Struct

from envyard.core.types import Rollout, value_of

PART = "env"  # the tag that names a task's part


MODULE = "module"  # the tag that names a task's member of a mix file


class Part(Struct, frozen=True):
    """What has a level of its own in a curriculum."""

    weight: float
    has_levels: bool
    curriculum: dict[str, Any]


class Description(Struct, frozen=True):
    """What the runtime needs to know of an environment. See `Environment` for the meanings."""

    parts: dict[str | None, Part]  # under None, an environment that is no mix
    has_summary: bool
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
    members: dict[str, "Description"] = {}  # of a mix file

    def passes(self, rollout: Rollout, metric: str | None) -> bool | None:
        """None if that is undefined. `metric` overrides the environment's own choice."""
        about = self.members.get(rollout.tags.get(MODULE, ""), self)
        value = value_of(rollout, metric or about.pass_metric)
        return None if value is None else value >= about.pass_threshold


class Member(Struct, frozen=True):
    name: str
    args: dict[str, Any] = {}
    weight: float = 1.0
    label: str | None = None
    curriculum: dict[str, Any] = {}
