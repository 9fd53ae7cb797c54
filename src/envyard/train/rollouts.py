"""The rollout function and the reward function that TRL's GRPOTrainer is given."""

import os
from pathlib import Path
from time import perf_counter
from typing import Any

from datasets import Dataset

from envyard.core.types import Rollout
from envyard.policies.tokens import Row
from envyard.rollout.settings import EnvSpec
from envyard.rollout.sources import Shuffled
from envyard.train.config import RolloutConfig
from envyard.train.engines import Sampling, check_sampling
from envyard.train.groups import PlayedGroup, Watch, fill, is_trained_on, measure, rollouts_of
from envyard.train.packing import Packed, joined
from envyard.train.player import ModelPlayer
from envyard.train.training_env import TrainingEnv
from envyard.util.errors import UsageError
from envyard.workers.handle import Handle


def open_training(config: RolloutConfig) -> TrainingEnv:
    return TrainingEnv(config, config.env, config.env_args, config.split, count=1, tasks=config.tasks or None)


def source_of(handle: Handle, spec: EnvSpec, config: RolloutConfig) -> Shuffled:
    return Shuffled(handle, config.split, None, spec.env_id, config.seed, rule=config.curriculum)


class TrainingRollouts:
    """What either of TRL's trainers gets its episodes from. `groups` are the last step's."""

    def __init__(self, training_env: TrainingEnv, config: RolloutConfig) -> None:
        self._env, self._config = training_env, config
        self._source = source_of(training_env.handle, training_env.spec, config)
        self.groups: list[list[Rollout]] = []
        # TRL counts its batches off a dataset. The tasks themselves come from the curriculum.
        self.dataset = Dataset.from_dict({"prompt": [""] * 2**16})

    def _figures(self, played: list[PlayedGroup]) -> dict[str, float]:
        levels = {f"level/{name}": level for name, level in self._source.levels().items()}
        return measure(played, self._config.resample_metric, self._env.handle.description) | levels

    def save_state(self, folder: str | os.PathLike[str]) -> None:
        """Store the sampler's place and the curriculum's levels, in a checkpoint's folder."""
        self._source.save(Path(folder))

    def load_state(self, folder: str | os.PathLike[str]) -> None:
        self._source.load(Path(folder))


class RolloutFunction(TrainingRollouts):
    """The rollout function for TRL. After each call, `groups` has the rollouts that it handed over."""

    def __init__(self, training_env: TrainingEnv, config: RolloutConfig) -> None:
        super().__init__(training_env, config)
        self._watch = Watch(training_env.secrets)
        self._trainer: Any = None
        self._metrics: dict[str, float] = {}

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """Play one row for each of the prompts, whose text is ignored."""
        if not trainer.model.training:
            raise UsageError("Rollouts plays training steps only. Give the trainer no eval_dataset.")
        config, args, began = self._config, trainer.args, perf_counter()
        if trainer is not self._trainer:
            check_sampling(args)
            self._trainer, self._player, self._packed = trainer, ModelPlayer(trainer, config), Packed(trainer)
        player = self._player
        self._source.group_size = args.num_generations
        sampling, generated = Sampling.of(args), player.seconds

        def play(count: int) -> list[PlayedGroup]:
            groups = player.play(
                self._source, self._source.draw(count), args.num_generations, sampling, exact=True
            )
            for rollout in rollouts_of(groups):  # the curriculum counts the groups that are dropped, too
                self._source.observe(rollout)
            return groups

        wanted = len(prompts) * trainer.accelerator.num_processes // args.num_generations
        chosen, played = fill(play, wanted, config.max_resamples, config.resample_metric)
        self._watch.check(chosen, played, trainer.state.global_step + 1)
        self.groups = [[each.rollout for each in group] for group in chosen]
        start, pad = trainer.accelerator.process_index * len(prompts), trainer.processing_class.pad_token_id
        mine = [each for group in chosen for each in group][start : start + len(prompts)]
        # TRL needs a row for every rollout, so one that is to get no gradient has a mask of zeros.
        idle = [Row([pad], [pad], [0], [0.0])]
        tokens = [rows if rows and is_trained_on(each, config.mask_overlong) else idle for each, rows in mine]
        self._packed.expect(tokens)
        rows = list(map(joined, tokens))
        generating = player.seconds - generated
        times = {"time/generation": generating, "time/envyard": perf_counter() - began - generating}
        self._metrics = self._figures(played) | times
        return {
            "prompt_ids": [row.prompt_ids for row in rows],
            "completion_ids": [row.completion_ids for row in rows],
            "logprobs": [row.logprobs for row in rows],
            "env_mask": [row.mask for row in rows],
            "env_reward": [each.rollout.reward for each in mine],
        }

    def reward(self, env_reward: list[float | None], log_metric: Any, **_: Any) -> list[float | None]:
        """Give TRL the rewards. A rollout with an error has None, and is left out of its group's baseline."""
        for name, value in self._metrics.items():
            log_metric(name, value)
        return env_reward
