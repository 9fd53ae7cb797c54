"""Batched generation with transformers, in which each sequence has its own seed and its own end."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import signature
from random import SystemRandom
from typing import Any

import torch
import transformers


@dataclass(eq=False)
class Sequence:
    prompt: list[int]
    max_tokens: int
    seed: int | None
    on_end: Callable[[Exception | None], object] = lambda error: None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None


class Sampler:
    def __init__(self, model: Any, tokenizer: Any, sampling: dict[str, Any]) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._batch_tokens = 32_768 if model.device.type == "cpu" else 131_072
        # transformers renamed it within version 5.
        self._cache_name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
        defaults = model.generation_config
        eos = defaults.eos_token_id
        self.end_ids = {tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])} - {None}
        stop = sampling.get("stop") or []
        self.stop: list[str] = [stop] if isinstance(stop, str) else stop

        def setting(name: str, neutral: float) -> Any:
            # The makers' settings are the defaults, if they meant the model to be sampled.
            value = sampling.get(name, getattr(defaults, name, None) if defaults.do_sample else None)
            return neutral if value is None else value

        self._temperature = setting("temperature", 1.0)
        self._penalty = setting("repetition_penalty", 1.0)
        self._filters = []
        if (top_k := setting("top_k", 0)) > 0:
            self._filters.append(transformers.TopKLogitsWarper(top_k))
        if (top_p := setting("top_p", 1.0)) < 1:
            self._filters.append(transformers.TopPLogitsWarper(top_p))
        if (min_p := setting("min_p", 0.0)) > 0:
            self._filters.append(transformers.MinPLogitsWarper(min_p))

    def take_batch(self, queue: list[Sequence]) -> list[Sequence]:
        """Remove the oldest sequence and those nearest to it in length, to spend little on padding."""
        oldest = len(queue[0].prompt)
        batch: list[Sequence] = []
        lengths: list[int] = []
        for sequence in sorted(queue, key=lambda each: abs(len(each.prompt) - oldest)):
            lengths.append(len(sequence.prompt) + sequence.max_tokens)
            padded = max(lengths) * len(lengths)
            if batch and (padded > self._batch_tokens or padded > 2 * sum(lengths)):
                break
            batch.append(sequence)
        queue[:] = [sequence for sequence in queue if sequence not in batch]
        return batch

    def generate(self, batch: list[Sequence], abandoned: threading.Event) -> None:
        """Fill in the sequences' ids, log-probabilities and finish reasons, and call each one's `on_end`."""
        try:
            with torch.no_grad():
                return self._generate(batch, abandoned)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
        self._batch_tokens //= 2
        rest = [sequence for sequence in batch if sequence.finish_reason is None]
        for sequence in rest:
            sequence.ids, sequence.logprobs = [], []
        while rest:
            self.generate(self.take_batch(rest), abandoned)
        return None

    def _generate(self, batch: list[Sequence], abandoned: threading.Event) -> None:
        # A group's rollouts share a prompt, which is read once.
        prompts = {prompt: row for row, prompt in enumerate(dict.fromkeys(tuple(s.prompt) for s in batch))}
        device, width, pad = self._model.device, max(map(len, prompts)), min(self.end_ids, default=0)
        inputs = torch.tensor([[pad] * (width - len(p)) + list(p) for p in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)
        positions = (mask.cumsum(-1) - 1).clamp(min=0)
        rows = torch.tensor([prompts[tuple(s.prompt)] for s in batch], device=device)  # of each live one
        seeds = (SystemRandom().getrandbits(31) if s.seed is None else s.seed for s in batch)
        live = [(s, torch.Generator(device).manual_seed(seed)) for s, seed in zip(batch, seeds, strict=True)]
        cache = None
        while not abandoned.is_set():
            output = self._model(
                input_ids=inputs,
                attention_mask=mask,
                position_ids=positions,
                use_cache=True,
                logits_to_keep=1,
                **{self._cache_name: cache},
            )
            cache = output[self._cache_name]
            tokens = self._choose(output.logits[rows, -1].float(), live)
            going = [at for at, (sequence, _) in enumerate(live) if not self._has_ended(sequence)]
            if not going:
                return
            if not len(going) == len(live) == len(mask):  # finished rows leave, so that they cost no more
                live, rows, tokens = [live[at] for at in going], rows[going], tokens[going]
                cache.reorder_cache(rows)
                mask, positions, rows = mask[rows], positions[rows], torch.arange(len(live), device=device)
            inputs, positions = tokens[:, None], positions[:, -1:] + 1
            mask = torch.cat([mask, torch.ones_like(inputs)], dim=-1)

    def _choose(self, logits: Any, live: list[tuple[Sequence, Any]]) -> Any:
        if self._penalty != 1:
            for row, (sequence, _) in zip(logits, live, strict=True):
                seen = sequence.prompt + sequence.ids
                row[seen] = torch.where(row[seen] > 0, row[seen] / self._penalty, row[seen] * self._penalty)
        logits = logits / (self._temperature or 1.0)
        logprobs = logits.log_softmax(-1)
        if self._temperature:
            for keep in self._filters:
                logits = keep(None, logits)
            rows = zip(logits.softmax(-1), live, strict=True)
            tokens = torch.cat([torch.multinomial(row, 1, generator=dice) for row, (_, dice) in rows])
        else:
            tokens = logits.argmax(-1)
        chosen = logprobs.gather(-1, tokens[:, None])[:, 0]
        for (sequence, _), token, logprob in zip(live, tokens.tolist(), chosen.tolist(), strict=True):
            sequence.ids.append(token)
            sequence.logprobs.append(logprob)
        return tokens

    def _has_ended(self, sequence: Sequence) -> bool:
        tail = self._tokenizer.decode(sequence.ids[-4 * max(map(len, self.stop)) :]) if self.stop else ""
        if sequence.ids[-1] in self.end_ids or any(stop in tail for stop in self.stop):
            sequence.finish_reason = "stop"
        elif len(sequence.ids) >= sequence.max_tokens:
            sequence.finish_reason = "length"
        else:
            return False
        sequence.on_end(None)
        return True
