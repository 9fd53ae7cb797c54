"""Any module in verl. Its rows come from `envyard dataset --trainer verl`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any
from uuid import uuid4

import ray
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

from envyard.bridges.shared.text_episode import grade
from envyard.bridges.shared.tickets import Ticket
from envyard.bridges.shared.token_episode import TokenLimits, codec_for, play_tokens, watched
from envyard.policies.tokens import Sampled
from envyard.rollout.blocking import wait_for
from envyard.util.errors import InfraError, UsageError

__all__ = ["EnvyardAgentLoop", "compute_score"]


def _queue() -> Any:
    """TransferQueue, if the run has one. verl's older trainer has none, and stops at any error."""
    if ray.is_initialized():  # or asking for an actor would start Ray
        with suppress(ValueError):
            ray.get_actor("TransferQueueController", namespace="transfer_queue")
            return import_module("transfer_queue")
    return None


def _stop(why: str) -> None:
    """verl's worker logs whatever is raised. But its trainer stops at an unknown status, and prints it."""
    if queue := _queue():
        tag = {"is_prompt": True, "global_steps": 0, "status": f"envyard stopped the run. {why}"}
        queue.kv_put(key="envyard", partition_id="envyard", tag=tag)


@contextmanager
def _episode(uid: str | None = None) -> Iterator[None]:
    """verl leaves a failed episode out of training, but in validation it would count one as `acc` 0."""
    with watched(_stop):
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            validating = queue.kv_list("val").get("val", {}) if (queue := _queue()) else {}
            if uid in validating if uid else validating:  # a reward function is not told its row's uid
                _stop(f"An episode failed during validation, where verl would count it as wrong. {error}")
            raise


def compute_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: Any = None, **kwargs: Any
) -> dict[str, float]:
    """Score a single-turn reply for verl. Metrics are left out: verl needs the same keys in each row."""
    with _episode():
        rollout, passed = wait_for(grade(Ticket.read(ground_truth), solution_str))
    assert rollout.reward is not None
    return {"score": rollout.reward, "acc": float(passed)}


class EnvyardAgentLoop(AgentLoopBase):  # type: ignore[misc]
    """Plays any module token for token, and gives verl the reward with the row."""

    def __init__(self, *args: Any, max_turn_tokens: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        rollout = self.rollout_config
        context = rollout.get("max_model_len")
        self._budget = TokenLimits(rollout.response_length, rollout.prompt_length, max_turn_tokens, context)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        request_id = uuid4().hex  # keeps the turns on one server, and so in its cache
        answers: list[Any] = []

        async def sample(prompt: list[int], limit: int) -> Sampled:
            answer = await self.server_manager.generate(
                request_id=request_id,
                prompt_ids=prompt,
                sampling_params={**sampling_params, "max_tokens": limit},
            )
            if answer.stop_reason in ("abort", "aborted"):
                raise InfraError("The server aborted the request, so the reply is not the model's whole one.")
            answers.append(answer)
            return Sampled(answer.token_ids, answer.log_probs or [0.0] * len(answer.token_ids))

        with _episode(row.get("uid")):
            ticket = Ticket.read(row.get("reward_model", {}).get("ground_truth"))
            codec = codec_for(self.tokenizer, self.apply_chat_template_kwargs)
            tokens, rollout, passed = await play_tokens(ticket, codec, sample, self._budget)
        fields = dict(answers[0].extra_fields)  # verl reads from these how stale the weights were
        if "max_global_steps" in answers[-1].extra_fields:
            fields["max_global_steps"] = answers[-1].extra_fields["max_global_steps"]
        fields["reward_extra_info"] = {"score": rollout.reward, "acc": float(passed)}
        fields["envyard_metrics"] = rollout.metrics
        return AgentLoopOutput(
            prompt_ids=tokens.prompt_ids,
            response_ids=tokens.completion_ids,
            response_mask=tokens.mask,
            response_logprobs=tokens.logprobs if answers[-1].log_probs else None,
            reward_score=rollout.reward,
            num_turns=2 * len(rollout.turns),
            multi_modal_data={},
            metrics={
                "generate_sequences": rollout.timing.model.duration,
                "tool_calls": rollout.timing.env.duration,
            },
            extra_fields={"turn_scores": [], "tool_rewards": [], **fields},
        )
