"""Good rollouts as fine-tuning data, in the conversational shape that TRL's SFTTrainer reads."""

import logging
from collections import defaultdict
from pathlib import Path
from typing import Any

from envyard.core.messages import with_parsed_arguments
from envyard.core.plain import dumps
from envyard.core.reasoning import without_reasoning
from envyard.core.types import Message, Rollout
from envyard.runs.store import read_metadata, read_rollouts

log = logging.getLogger("envyard")


def select(paths: list[Path], min_reward: float | None, best: int | None, truncated: bool) -> list[Rollout]:
    """Without `min_reward`, the rollouts that reach their run's pass threshold. Repeats are taken once."""
    by_task: defaultdict[str, dict[bytes, Rollout]] = defaultdict(dict)
    for path in paths:
        run = read_metadata(path)
        if run.split != "train":
            log.warning(
                '%s is of the evaluation split "%s". A model trained on it cannot be fairly evaluated there.',
                path,
                run.split,
            )
        least = run.pass_threshold if min_reward is None else min_reward
        for rollout in read_rollouts(path):
            good = rollout.reward is not None and rollout.reward >= least
            if good and rollout.stop_condition != "forfeit" and (truncated or not rollout.is_truncated):
                by_task[rollout.task_id].setdefault(dumps([rollout.prompt, rollout.completion]), rollout)
    ranked = (sorted(each.values(), key=lambda rollout: -(rollout.reward or 0)) for each in by_task.values())
    return [rollout for each in ranked for rollout in each[:best]]


def example(rollout: Rollout, reasoning: bool) -> dict[str, Any]:
    messages = rollout.prompt + [_for_training(message, reasoning) for message in rollout.completion]
    tools = [{"type": "function", "function": tool} for tool in rollout.tool_defs]
    return {"messages": [with_parsed_arguments(message) for message in messages], "tools": tools}


def _for_training(message: Message, reasoning: bool) -> Message:
    """Reasoning goes into the text, since most chat templates would drop a field of its own."""
    if message["role"] != "assistant":
        return message
    message = dict(message)
    thought, text = message.pop("reasoning_content", None), message["content"]
    if not reasoning:
        spoken = without_reasoning(text)
        message["content"] = text if spoken == text else spoken.lstrip()
    elif thought:
        message["content"] = f"<think>\n{thought}\n</think>\n\n{text}"
    return message
