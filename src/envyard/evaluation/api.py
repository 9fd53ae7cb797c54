"""Evaluating from Python."""

import asyncio
from contextlib import nullcontext
from typing import Unpack

from envyard.evaluation.evaluation import Evaluation
from envyard.evaluation.settings import ModelLike, Options
from envyard.rollout.blocking import run_main, wait_for
from envyard.rollout.settings import EnvLike
from envyard.runs.run import Run
from envyard.ui.progress import show_notices


async def aevaluate(
    env: EnvLike | None = None, model: ModelLike | None = None, **options: Unpack[Options]
) -> Run:
    """`evaluate`, for code that is already async."""
    with nullcontext() if options.get("progress") is False else show_notices():
        return await Evaluation(env, model, options, keep_unsaved=True).run()


def evaluate(env: EnvLike | None = None, model: ModelLike | None = None, **options: Unpack[Options]) -> Run:
    """Do what `envyard eval` does. The options are its flags' long names.

    `env` may also be a live environment, which runs in this process, and `model` a function from
    messages to a reply. Raises `UsageError` where the command would exit with 2.
    """
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook
        return wait_for(aevaluate(env, model, **options))
    return run_main(aevaluate(env, model, **options))
