"""Evaluation during training, saved as ordinary runs."""

import logging
from functools import partial
from pathlib import Path
from time import monotonic

from envyard.evaluation.options import Options
from envyard.rollout.blocking import wait_for
from envyard.rollout.sources import InOrder
from envyard.train.arena import Arena
from envyard.train.config import Config
from envyard.train.engines import Sampling
from envyard.train.stage import Stage

log = logging.getLogger("envyard")


def open_held_out(config: Config) -> Arena:
    own = config.eval
    inherited = config.env_args if own.env is None else {}
    options = Options(
        env_args=inherited | (own.env_args or {}) or None,
        split=own.split,
        num_examples=own.num_examples,
        rollouts_per_example=own.rollouts_per_example,
        difficulty=own.difficulty,
        max_tokens=own.max_tokens or config.max_tokens,
        temperature=config.temperature if own.temperature is None else own.temperature,
        sampling_args={"top_p": own.top_p, "top_k": own.top_k},
    )
    return Arena(own.env or config.env, options, config)


def warn_of_overlap(training: Arena, held_out: Arena) -> None:
    """Only the plainest case, a dataset that serves both splits. `envyard check` looks further."""
    first = [wait_for(each.handle.fingerprint(each.run.split, 1)) for each in (training, held_out)]
    if first[0] and first[0] == first[1]:
        log.warning("The evaluation's tasks are those of training, so its figures are not held out.")


def evaluate(arena: Arena, stage: Stage, path: Path | None, model: str) -> dict[str, float]:
    """Every process plays its share. The one that is given a `path` saves the run, and gets its figures."""
    run, began = arena.run, monotonic()
    play = partial(stage.play, arena, range(run.num_examples or 0), InOrder(arena.handle, run).task)
    groups = [[row.rollout for row in group] for group in play(Sampling(**run.sampling_args), exact=False)]
    if path is None:
        return {}
    summary = arena.save(path, groups, began, model=model)
    figures = {
        "reward": summary.avg_reward,
        "pass_rate": summary.pass_at_k["1"],
        "error_rate": summary.errors / summary.rollouts,
        **{f"metrics/{name}": value for name, value in (summary.avg_metrics | summary.figures).items()},
    }
    return {f"eval_{name}": value for name, value in figures.items() if value is not None}
