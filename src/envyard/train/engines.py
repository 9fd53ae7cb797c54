"""What samples tokens from the model in training: transformers, or the vLLM that TRL keeps in step."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

from accelerate.utils import gather_object, is_peft_model
from trl.distributed import DistributedBackend
from trl.models import unwrap_model_for_generation

from envyard.policies.sampler import Sampler, Sequence
from envyard.policies.tokens import Sampled


class Ask(NamedTuple):
    prompt: list[int]
    limit: int
    seed: int | None


class Sampling(NamedTuple):
    max_tokens: int
    temperature: float
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, args: Any) -> "Sampling":
        """The sampling settings of a `GRPOConfig`."""
        others = (args.top_p, args.top_k or 0, args.min_p or 0.0, args.repetition_penalty)
        return cls(args.max_completion_length, args.temperature, *others)


class Engine(Protocol):
    def __call__(self, asks: list[Ask]) -> list[Sampled]:
        """Every process of the training calls this together, even with nothing to ask."""


def engine_of(trainer: Any, sampling: Sampling, end_ids: set[int]) -> AbstractContextManager[Engine]:
    return (_vllm if trainer.use_vllm else _transformers)(trainer, sampling, end_ids)


@contextmanager
def _transformers(trainer: Any, sampling: Sampling, end_ids: set[int]) -> Iterator[Engine]:
    def generate(asks: list[Ask]) -> list[Sampled]:
        sequences = [Sequence(*ask) for ask in asks]
        queue = list(sequences)
        while queue:
            sampler.generate(sampler.take_batch(queue), threading.Event())
        return [Sampled(each.ids, each.logprobs, each.finish_reason) for each in sequences]

    was_training, checkpointing = trainer.model.training, trainer.args.gradient_checkpointing_kwargs
    with (
        unwrap_model_for_generation(
            trainer.model_wrapped, trainer.accelerator, gradient_checkpointing_kwargs=checkpointing
        ) as model,
        DistributedBackend(trainer.accelerator).summon_full_params(trainer.model_wrapped, recurse=False),
        trainer.accelerator.autocast(),
    ):
        inner = model.get_base_model() if is_peft_model(model) else model
        sampler = Sampler(inner, trainer.processing_class, sampling._asdict())
        sampler.end_ids = end_ids
        model.eval()
        try:
            yield generate
        finally:
            model.train(was_training)


@contextmanager
def _vllm(trainer: Any, sampling: Sampling, end_ids: set[int]) -> Iterator[Engine]:
    vllm = trainer.vllm_generation

    def generate(asks: list[Ask]) -> list[Sampled]:
        # A call has one limit, and a server refuses one that could overrun the context. Halving the
        # limit until it fits keeps the calls few.
        limits = [_halved(sampling.max_tokens, ask.limit) for ask in asks]
        sampled: dict[int, Sampled] = {}
        for limit in sorted(set(gather_object(limits))):
            chosen = [at for at, own in enumerate(limits) if own == limit]
            vllm.max_completion_length = limit
            _, ids, logprobs, *_ = vllm.generate([asks[at].prompt for at in chosen], None, 1)
            for at, tokens, chances in zip(chosen, ids, logprobs, strict=True):
                own = [float("nan") if first is None else first for first, *_ in chances]
                sampled[at] = Sampled(list(tokens), own, "length" if len(tokens) >= limit else "stop")
        return [sampled[at] for at in range(len(asks))]

    if trainer._last_loaded_step != trainer.state.global_step:  # TRL does this before training rollouts only
        vllm.sync_weights()
        trainer._last_loaded_step = trainer.state.global_step
    settings = sampling._asdict()
    settings["max_completion_length"] = settings.pop("max_tokens")
    settings["generation_kwargs"] = vllm.generation_kwargs | {"stop_token_ids": sorted(end_ids)}
    before = {name: getattr(vllm, name) for name in settings}
    vars(vllm).update(settings)
    try:
        yield generate
    finally:
        vars(vllm).update(before)


def _halved(most: int, room: int) -> int:
    while most > room:
        most //= 2
    return most
