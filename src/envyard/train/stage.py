"""A TRL trainer's model as a player: its tokens, its engine, and each process's share of the groups."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import cache, partial
from typing import Any

from accelerate.utils import broadcast_object_list, gather_object

from envyard.core.types import EnvError, Failure, Task, stop_on_bad_input
from envyard.policies.pretrained import context_length
from envyard.policies.tape import Afresh, Codec, Tape
from envyard.rollout.blocking import wait_for
from envyard.rollout.scheduler import together
from envyard.train.arena import Arena, Row
from envyard.train.config import Playing
from envyard.train.engines import Sampling, engine_of
from envyard.train.lockstep import Lockstep

log = logging.getLogger("envyard")
_say_once = cache(log.warning)

Fetch = Callable[[int], Awaitable[Task]]


class Stage:
    def __init__(self, trainer: Any, config: Playing) -> None:
        self.seconds = 0.0  # spent generating, in all
        self._trainer, self._concurrency = trainer, config.concurrency
        args = trainer.args
        self._codec = Codec(
            trainer.processing_class, args.chat_template_kwargs, trainer.eos_token_ids, say=_say_once
        )
        in_vllm = args.use_vllm and args.vllm_max_model_length
        limits = config.max_length, context_length(trainer.model), in_vllm
        self._max_length = min(filter(None, limits))

    def play(
        self, arena: Arena, numbers: Sequence[int], fetch: Fetch, sampling: Sampling, exact: bool
    ) -> list[list[Row]]:
        """A group for each number. Every process calls this together, and each gets all the groups.

        Only the first process fetches tasks. An `exact` episode is one row of tokens, for training.
        """
        accelerator = self._trainer.accelerator
        rank, size = accelerator.process_index, accelerator.num_processes
        tasks = [wait_for(together(_fetched(fetch, n) for n in numbers)) if rank == 0 else None]
        mine = list(zip(numbers, broadcast_object_list(tasks)[0], strict=True))[rank::size]
        kind = Tape if exact else Afresh
        player = partial(kind, self._codec, max_tokens=sampling.max_tokens, max_length=self._max_length)
        with engine_of(self._trainer, sampling, self._codec.end_ids) as engine:
            lockstep = Lockstep(engine, self._concurrency)
            groups = lockstep.run(together(arena.play_group(task, n, lockstep, player) for n, task in mine))
        self.seconds += lockstep.seconds
        return sorted(gather_object(groups), key=lambda group: group[0].rollout.example_id)


async def _fetched(fetch: Fetch, number: int) -> Task | Failure:
    try:
        return await fetch(number)
    except EnvError as error:
        stop_on_bad_input(error.failure)
        return error.failure
