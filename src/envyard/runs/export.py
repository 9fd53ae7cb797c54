"""Good rollouts as fine-tuning data, in the conversational shape that TRL's SFTTrainer reads."""

from collections import defaultdict
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from envyard.core.messages import count_turns, is_reply, with_parsed_arguments
from envyard.core.plain import dumps
from envyard.core.reasoning import without_reasoning
from envyard.core.text import log
from envyard.core.transcript import model_calls
from envyard.core.types import Message, Rollout, Tools
from envyard.runs.store import read_metadata, read_rollouts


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


def examples(rollouts: list[Rollout], reasoning: bool) -> list[dict[str, Any]]:
    """A row for each stretch of turns in which every call extends the one before: usually, one a rollout.

    If one needs several, all rows also have `prompt` and `completion`, so that each reply is learned once.
    """
    stretches = [stretch for rollout in rollouts for stretch in _stretches(rollout)]
    rows = []
    for stretch in stretches:
        messages = [with_parsed_arguments(m) for m in stretch.prompt]
        messages += (with_parsed_arguments(_for_training(m, reasoning)) for m in stretch.completion)
        rows.append(
            {"messages": messages, "tools": [{"type": "function", "function": t} for t in stretch.tools]}
        )
    if len(rows) > len(rollouts):
        for row, stretch in zip(rows, stretches, strict=True):
            opening = len(stretch.prompt)
            row |= {"prompt": row["messages"][:opening], "completion": row["messages"][opening:]}
    return rows


class _Stretch(NamedTuple):
    prompt: list[Message]
    completion: list[Message]
    tools: Tools


def _stretches(rollout: Rollout) -> list[_Stretch]:
    found: list[_Stretch] = []
    for shown, tools, reply in model_calls(rollout):
        so_far = found[-1].prompt + found[-1].completion if found else []
        added = shown[len(so_far) :]
        # An assistant message among them is the environment's, and must not be learned from.
        if found and tools == found[-1].tools and shown[: len(so_far)] == so_far and not count_turns(added):
            found[-1].completion.extend([*added, reply])
        else:
            found.append(_Stretch(shown, [reply], tools))
    results = list(takewhile(lambda message: not is_reply(message), reversed(rollout.completion)))
    if found:
        found[-1].completion.extend(m for m in reversed(results) if m["role"] != "assistant")
    return found or [_Stretch(rollout.prompt, rollout.completion, rollout.tool_defs)]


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
