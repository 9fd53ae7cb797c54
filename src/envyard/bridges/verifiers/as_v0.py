"""One of our modules as a Verifiers v0 environment."""

import os
from functools import partial
from itertools import islice
from typing import Any

import verifiers as vf
from verifiers.types import Response, ResponseMessage, RolloutOutput, Tool

from envyard.bridges.verifiers.proxy import Proxy, pack_task
from envyard.core.types import EnvError, Reply, Usage
from envyard.modules.module import Module
from envyard.rollout.blocking import await_in_background, background_loop
from envyard.rollout.group import score_group
from envyard.util.errors import UsageError
from envyard.util.messages import as_assistant, text_of
from envyard.util.plain import json_safe

ENDLESS = {"train": 1000, "eval": 100}  # tasks taken of an endless split, since a dataset has an end
_TASK, _PLAY, _STEP = "envyard_task", "envyard_play", "envyard_step"
# Verifiers copies each metric into a rollout's record, over any field of that name.
_FIELDS = {*RolloutOutput.__annotations__, "reward", "metrics", "error", "answer", "info"}


class ProxyEnv(vf.MultiTurnEnv):
    def __init__(self, module: Module, args: dict[str, Any]) -> None:
        self.proxy = proxy = Proxy(module, args)
        super().__init__(
            dataset=partial(_dataset, proxy, "train"),
            eval_dataset=partial(_dataset, proxy, "eval"),
            rubric=ProxyRubric(proxy),
            pass_threshold=proxy.handle.description.pass_threshold,
        )

    async def generate(self, *args: Any, **kwargs: Any) -> Any:
        """vf-eval's summary needs every metric of every rollout. What it has saved by now is not padded."""
        results = await super().generate(*args, **kwargs)
        missing = {name: 0.0 for output in results["outputs"] for name in output["metrics"]}
        for output in results["outputs"]:
            output["metrics"] = missing | output["metrics"]
        return results

    async def setup_state(self, state: Any) -> Any:
        state[_PLAY] = play = self.proxy.play(state["info"][_TASK])
        state[_STEP] = step = await _checked(play.reset())
        state["prompt"] = _theirs(step.messages)
        return state

    async def get_prompt_messages(self, state: Any) -> Any:
        tools = (tool.get("function", tool) for tool in state[_PLAY].recorder.tools)
        state["tool_defs"] = [Tool(**{"description": "", "parameters": {}, **tool}) for tool in tools]
        context = state[_STEP].context
        return _theirs(context) if context else await super().get_prompt_messages(state)

    async def env_response(self, messages: Any, state: Any, **_: Any) -> Any:
        return _theirs(state[_STEP].messages)

    async def get_model_response(self, state: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super().get_model_response(state, *args, **kwargs)
        except vf.EmptyModelResponseError:  # the model's doing, so it is scored
            message = ResponseMessage(content="", finish_reason="stop", is_truncated=False)
            return Response(id="", created=0, model=state["model"], message=message)

    async def add_model_response(self, state: Any, prompt_messages: Any, response: Any) -> None:
        """Play the model's turn as soon as it arrives, since Verifiers never steps the last one."""
        await super().add_model_response(state, prompt_messages, response)
        play, used = state[_PLAY], response.usage
        message = as_assistant(response.message.model_dump(exclude={"tokens"}), len(play.transcript.turns))
        usage = Usage(used.prompt_tokens, used.completion_tokens) if used else Usage()
        reply = Reply(message, response.message.finish_reason or "stop", usage)
        state[_STEP] = await _checked(play.step(reply))

    @vf.stop
    async def episode_ended(self, state: Any) -> bool:
        return _STEP in state and bool(state[_STEP].done)

    async def render_completion(self, state: Any) -> None:
        state["completion"] = _theirs(state[_PLAY].transcript.completion) if _PLAY in state else []

    @vf.cleanup
    async def finish_episode(self, state: Any) -> None:
        if (play := state.get(_PLAY)) is None:
            return
        try:
            if state.get("is_completed") and not state.get("error"):
                if not play.transcript.turns:
                    raise vf.InfraError("The model never got to speak.")
                reason = "context_overflow" if state.get("prompt_too_long") else "max_turns"
                await _checked(play.finish(reason))
                state["is_truncated"] = play.transcript.is_truncated
        except vf.InfraError as error:
            state["error"] = error
        finally:
            background_loop().call_soon_threadsafe(play.close)


class ProxyRubric(vf.Rubric):
    """Reports the scores that the workers gave. Verifiers has no null reward: an error comes with a 0."""

    def __init__(self, proxy: Proxy) -> None:
        super().__init__()
        self._proxy = proxy

    @property
    def has_group_rewards(self) -> bool:
        return self._proxy.handle.description.has_group_rewards

    async def score_rollout(self, state: Any) -> None:
        self._proxy.no_group_rewards("independent scoring")
        await self.score_group([state])

    async def score_group(self, states: list[Any]) -> None:
        await await_in_background(score_group(self._proxy.handle, [s[_PLAY] for s in states if _PLAY in s]))
        for state in states:
            play = state.get(_PLAY)
            if play and play.error:
                state["error"] = vf.InfraError(str(play.error))
            score = play and play.score
            state["reward"] = score.reward if score else 0.0
            metrics = score.metrics if score else {}
            state["metrics"] = {f"metric_{k}" if k in _FIELDS else k: v for k, v in metrics.items()}
        for state in states:
            state["advantage"] = state["reward"] - sum(each["reward"] for each in states) / len(states)
            for turn in state["trajectory"]:
                turn.update(reward=state["reward"], advantage=state["advantage"])


def _dataset(proxy: Proxy, wanted: str) -> Any:
    from datasets import Dataset

    splits = proxy.handle.description.splits
    split, limit = wanted if wanted in splits else splits[0], os.environ.get("ENVYARD_NUM_TASKS", "")
    if limit and not (limit.isdecimal() and int(limit)):
        raise UsageError(f"The variable ENVYARD_NUM_TASKS must be a number above 0, but is {limit!r}.")
    rows = [
        {
            "prompt": json_safe([{"role": m["role"], "content": text_of(m)} for m in task.prompt]),
            "answer": "" if task.answer is None else json_safe(str(task.answer)),
            "info": {_TASK: pack_task(task)},
        }
        for task in islice(proxy.tasks(split), int(limit or proxy.size(split) or ENDLESS[wanted]))
    ]
    return Dataset.from_list(rows)


async def _checked(call: Any) -> Any:
    try:
        return await await_in_background(call)
    except EnvError as error:
        raise vf.InfraError(str(error)) from None


def _theirs(messages: list[Any]) -> Any:
    from verifiers.utils.message_utils import normalize_messages

    return normalize_messages(json_safe(messages))
