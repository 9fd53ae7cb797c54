"""A transformers model in this process, which answers concurrent episodes in batches."""

import asyncio
import logging
import os
import threading
from concurrent.futures import Future
from random import Random
from typing import TYPE_CHECKING, Any

from envyard.core.errors import UsageError, require, suggest
from envyard.core.messages import count_turns
from envyard.core.types import Reply, Usage
from envyard.policies.base import ContextOverflow, Policy, Request, in_background
from envyard.policies.chat_format import ChatFormat, read_reply

if TYPE_CHECKING:
    from envyard.policies.sampler import Sequence

log = logging.getLogger("envyard")

DEFAULT_MAX_TOKENS = 512
_SETTINGS = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "stop",
    "max_completion_tokens",
    "chat_template_kwargs",
)
_GATHER = 0.02  # seconds to wait for other episodes' requests to join a batch


class LocalPolicy(Policy):
    def __init__(self, name: str, sampling: dict[str, Any]) -> None:
        super().__init__()
        for key in sampling.keys() - _SETTINGS:
            raise UsageError(f'A local model takes no sampling setting "{key}". {suggest(key, _SETTINGS)}')
        self._name = os.path.expanduser(name)
        self._sampling = sampling
        self._max_tokens = sampling.get("max_tokens") or sampling.get("max_completion_tokens")
        self._seeds = Random()
        self._queue: list[Sequence] = []
        self._batcher: asyncio.Task[None] | None = None
        self._loading: asyncio.Future[None] | None = None
        self._loaded = False

    async def start(self) -> None:
        if not self._loaded:
            self._loading = self._loading or in_background(self._load)
            await asyncio.shield(self._loading)

    def _load(self) -> None:
        log.info("Loading %s", self._name)
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        torch, transformers = require("torch", "local"), require("transformers", "local")
        from envyard.policies.sampler import Sampler

        transformers.logging.set_verbosity_error()
        if not os.isatty(2):
            transformers.logging.disable_progress_bar()
        device = (
            "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        )
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(self._name, trust_remote_code=False)
            if not self._tokenizer.chat_template:
                raise UsageError(f'"{self._name}" has no chat template. Choose an instruction-tuned model.')
            dtype = torch.float32 if device == "cpu" else "auto"  # half precision is much slower on CPUs
            model = transformers.AutoModelForCausalLM.from_pretrained(
                self._name, dtype=dtype, trust_remote_code=False
            )
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f'The model "{self._name}" is not a model\'s folder, and could not be loaded from the '
                f"Hugging Face hub or its cache ({' '.join(str(error).split())[:300]})"
            ) from error
        self._context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31
        self._batch_tokens = 32_768 if device == "cpu" else 131_072
        self._out_of_memory = torch.OutOfMemoryError
        self._sampler = Sampler(model.to(device).eval(), self._tokenizer, self._sampling)
        self._format = ChatFormat(
            self._tokenizer, self._sampling.get("chat_template_kwargs", {}), self.say_once
        )
        self._loaded = True

    async def act(self, request: Request) -> Reply:
        await self.start()
        from envyard.policies.sampler import Sequence

        prefill = request.prefill or ""
        text = self._format.render(request.messages, request.tools) + prefill
        prompt = self._tokenizer.encode(text, add_special_tokens=False)
        room = self._context - len(prompt)
        if room < 1:
            raise ContextOverflow(
                f"The prompt has {len(prompt)} tokens, but the context holds {self._context}."
            )
        if self._max_tokens and self._max_tokens > room:
            self.say_once(f"max_tokens={self._max_tokens} exceeds the context; shrinking it to fit.")
        seed = self._seeds.getrandbits(31) if request.seed is None else request.seed
        ended: Future[Exception | None] = Future()  # set from the generating thread
        ended.set_running_or_notify_cancel()
        sequence = Sequence(prompt, min(self._max_tokens or DEFAULT_MAX_TOKENS, room), seed, ended.set_result)
        self._queue.append(sequence)
        if self._batcher is None or self._batcher.done():
            self._batcher = asyncio.create_task(self._run_batches())
        if error := await asyncio.wrap_future(ended):
            raise error
        message = read_reply(prefill + self._decode(sequence), request.tools, count_turns(request.messages))
        reason = "tool_calls" if "tool_calls" in message and sequence.finish_reason == "stop" else None
        usage = Usage(len(prompt), len(sequence.ids))
        return Reply(message, reason or str(sequence.finish_reason), usage, sequence.ids, sequence.logprobs)

    def _decode(self, sequence: "Sequence") -> str:
        # Special tokens stay, since some are tags such as <think>. Decoding after the prompt's last
        # tokens keeps a leading space, which some tokenizers drop at the start of a text.
        ids = sequence.ids[:-1] if sequence.ids[-1] in self._sampler.end_ids else sequence.ids
        lead = self._tokenizer.decode(sequence.prompt[-4:])
        text: str = self._tokenizer.decode(sequence.prompt[-4:] + ids)[len(lead) :]
        for stop in self._sampler.stop:
            text = text.partition(stop)[0]
        return text

    async def _run_batches(self) -> None:
        while self._queue:
            await asyncio.sleep(_GATHER)
            batch, abandoned = self._take_batch(), threading.Event()
            try:
                await asyncio.to_thread(self._sampler.generate, batch, abandoned)
            except Exception as error:
                unfinished = [sequence for sequence in batch if sequence.finish_reason is None]
                if isinstance(error, self._out_of_memory) and len(batch) > 1:
                    self._batch_tokens //= 2
                    self._queue[:0] = unfinished
                    for sequence in unfinished:
                        sequence.ids, sequence.logprobs = [], []
                else:
                    for sequence in unfinished:
                        sequence.on_end(error)
            finally:
                abandoned.set()

    def _take_batch(self) -> list["Sequence"]:
        """The oldest request and those nearest to it in length, so that little is spent on padding."""
        oldest = len(self._queue[0].prompt)
        batch: list[Sequence] = []
        lengths: list[int] = []
        for sequence in sorted(self._queue, key=lambda each: abs(len(each.prompt) - oldest)):
            lengths.append(len(sequence.prompt) + sequence.max_tokens)
            padded = max(lengths) * len(lengths)
            if batch and (padded > self._batch_tokens or padded > 2 * sum(lengths)):
                break
            batch.append(sequence)
        self._queue = [sequence for sequence in self._queue if sequence not in batch]
        return batch

    async def close(self) -> None:
        self._queue.clear()
        if self._batcher:
            self._batcher.cancel()
            self._batcher = None
