"""The rollout function and the reward function that TRL's GRPOTrainer is given."""

import os
from pathlib import Path
from time import perf_counter
from typing import Any

from datasets import Dataset

from envyard.core.errors import UsageError
from envyard.core.text import log
from envyard.core.types import Rollout
from envyard.rollout.sources import Shuffled
from envyard.train.config import RolloutConfig
from envyard.train.engines import Sampling
from envyard.train.groups import Rows, fill, is_flat, is_overlong, measure, rollouts_of
from envyard.train.player import ModelPlayer
from envyard.train.training_env import Row, TrainingEnv

_FAILED_STEPS = 3  # in a row, with no rollout scored, after which training stops


def open_training(config: RolloutConfig) -> TrainingEnv:
    training_env = TrainingEnv(config, config.env, config.env_args, config.split, count=1)
    try:
        training_env.refuse_windows()
    except BaseException:
        training_env.close()
        raise
    return training_env


class RolloutFunction:
    """After each call, `groups` has the rollouts that were handed to the trainer."""

    def __init__(self, training_env: TrainingEnv, config: RolloutConfig) -> None:
        self._env, self._config = training_env, config
        self._source = Shuffled(
            training_env.handle,
            training_env.split,
            None,
            training_env.spec.env_id,
            config.seed,
            rule=config.curriculum,
        )
        self.groups: list[list[Rollout]] = []
        # TRL counts its batches off a dataset. The tasks themselves come from the curriculum.
        self.dataset = Dataset.from_dict({"prompt": [""] * 2**16})
        self._player: ModelPlayer | None = None
        self._metrics: dict[str, float] = {}
        self._flat_steps = self._failed_steps = 0

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """One row for each of the prompts, whose text is ignored."""
        if not trainer.model.training:
            raise UsageError("Rollouts plays training steps only. Give the trainer no eval_dataset.")
        config, args, began = self._config, trainer.args, perf_counter()
        player = self._player = self._player or ModelPlayer(trainer, config)
        self._source.group_size = args.num_generations
        sampling, generated = Sampling.of(args), player.seconds

        def play(count: int) -> list[Rows]:
            groups = player.play(
                self._source, self._source.draw(count), args.num_generations, sampling, exact=True
            )
            for rollout in rollouts_of(groups):  # the curriculum counts the groups that are dropped, too
                self._source.observe(rollout)
            return groups

        wanted = len(prompts) * trainer.accelerator.num_processes // args.num_generations
        chosen, played = fill(play, wanted, config.max_resamples, config.resample_metric)
        self._warn(chosen, played, trainer.state.global_step + 1)
        self.groups = [[row.rollout for row in group] for group in chosen]
        start = trainer.accelerator.process_index * len(prompts)
        rows = [row for group in chosen for row in group][start : start + len(prompts)]
        rows = [self._for_training(row, trainer.processing_class.pad_token_id) for row in rows]
        generating = player.seconds - generated
        self._metrics = {
            **measure(played, config.resample_metric, self._env.handle.description),
            **{f"level/{name}": level for name, level in self._source.levels().items()},
            "time/generation": generating,
            "time/envyard": perf_counter() - began - generating,
        }
        return {
            "prompt_ids": [row.prompt_ids for row in rows],
            "completion_ids": [row.completion_ids for row in rows],
            "logprobs": [row.logprobs for row in rows],
            "env_mask": [row.mask for row in rows],
            "env_reward": [row.rollout.reward for row in rows],
        }

    def reward(self, env_reward: list[float | None], log_metric: Any, **_: Any) -> list[float | None]:
        """None for a rollout with an error, which TRL leaves out of its group's baseline."""
        for name, value in self._metrics.items():
            log_metric(name, value)
        return env_reward

    def _for_training(self, row: Row, pad: int) -> Row:
        """TRL needs a row for every rollout, so one that is to get no gradient has a mask of zeros."""
        if row.rollout.reward is None or (self._config.mask_overlong and is_overlong(row.rollout)):
            return Row(row.rollout, [pad], [pad], [0], [0.0])
        return row

    def _warn(self, chosen: list[Rows], played: list[Rows], step: int) -> None:
        rollouts = rollouts_of(played)
        errors = [rollout.error for rollout in rollouts if rollout.error]
        first = errors and self._env.secrets.hide(str(errors[0]))[:300]
        self._failed_steps = self._failed_steps + 1 if len(errors) == len(rollouts) else 0
        if self._failed_steps == _FAILED_STEPS:
            raise UsageError(
                f"No rollout has been scored for {_FAILED_STEPS} steps. The first error: {first}"
            )
        if errors:
            log.warning(
                "Step %d: %d of %d rollouts have an error. %s", step, len(errors), len(rollouts), first
            )
        self._flat_steps = self._flat_steps + 1 if all(is_flat(group, None) for group in chosen) else 0
        if self._flat_steps.bit_count() == 1 and not self._failed_steps:  # at 1, 2, 4, 8 ... in a row
            log.warning(
                "Step %d: every group is flat (its rollouts have equal rewards), so there is nothing to "
                "learn from. Such steps in a row: %d. Unless the tasks are mastered, try easier ones, larger "
                "groups, more tokens or a shaped reward.",
                step,
                self._flat_steps,
            )

    def save_state(self, folder: str | os.PathLike[str]) -> None:
        """Store the sampler's place and the curriculum's levels, in a checkpoint's folder."""
        self._source.save(Path(folder))

    def load_state(self, folder: str | os.PathLike[str]) -> None:
        self._source.load(Path(folder))
