"""The sampler of training: the curriculum's draws, with each pass over a dataset in an order of its own."""

from array import array
from functools import lru_cache
from pathlib import Path
from random import Random

from envyard.core.plain import derive_seed
from envyard.core.types import Task
from envyard.rollout.sources import _STATE, Adaptive


class Shuffled(Adaptive):
    def draw(self, count: int) -> list[int]:
        """The numbers of the next tasks."""
        return [self._curriculum.draw().number for _ in range(count)]

    async def task(self, index: int) -> Task:
        draw, split = self._draw(index), self._run.split
        if draw.env not in self._sizes:
            self._sizes[draw.env] = await self._handle.size(split, self._keys[draw.env])
        position = draw.index
        if size := self._sizes[draw.env]:
            position = _order(size, derive_seed(self._run.seed, draw.env, position // size))[position % size]
        return await self._handle.task(split, position, draw.difficulty, self._keys[draw.env])

    def load(self, folder: Path) -> None:
        self._curriculum.load_state(folder / _STATE)


@lru_cache(maxsize=64)
def _order(size: int, seed: int) -> "array[int]":
    order = array("I", range(size))
    Random(seed).shuffle(order)
    return order
