"""Reading a shared prefix once: which models allow it, and the keys and values of what has been read."""

from bisect import bisect_left, insort
from typing import Any

import torch

from envyard.util.pieces import shared_length

Ids = tuple[int, ...]
_MOST_BYTES = 2**30


def longest_shareable(model: Any) -> float:
    """Find the longest prefix that can be cached: tokens must interact only through maskable attention.

    That is not so for a recurrent layer, a kernel that takes no mask, or beyond a sliding window.
    """
    config = model.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ())
    takes_masks = model._supports_attention_backend and config._attn_implementation in ("sdpa", "eager")
    if not takes_masks or layers - {"attention", "full_attention", "sliding_attention"}:
        return 0
    slides = "sliding_attention" in layers or not layers
    return (slides and getattr(config, "sliding_window", None)) or float("inf")


class PrefixCache:
    """The keys and values of recent sequences, each as [layer, 2, head, token, channel]."""

    def __init__(self) -> None:
        self._states: dict[Ids, Any] = {}  # the oldest first
        self._sorted: list[Ids] = []
        self._bytes = 0

    def find(self, ids: Ids) -> Any:
        """Get the cached states of the longest known prefix, or None."""
        at = bisect_left(self._sorted, ids)
        neighbours = self._sorted[max(0, at - 1) : at + 1]
        length, best = max(((shared_length(ids, each), each) for each in neighbours), default=(0, ()))
        return self._states[best][..., :length, :] if length else None

    def keep(self, ids: Ids, cache: Any, row: int, mask: Any) -> None:
        """Copy one row of a batch's cache, less its padding."""
        at = bisect_left(self._sorted, ids)
        if self._sorted[at:] and self._sorted[at][: len(ids)] == ids:
            return
        if at and ids[: len(self._sorted[at - 1])] == self._sorted[at - 1]:
            self._drop(self._sorted[at - 1])
        layers = [torch.stack([layer.keys[row], layer.values[row]]) for layer in cache.layers]
        self._states[ids] = states = torch.stack(layers)[..., mask[row].bool(), :]
        insort(self._sorted, ids)
        self._bytes += states.nbytes
        while self._bytes > _MOST_BYTES:
            self._drop(next(iter(self._states)))

    def _drop(self, ids: Ids) -> None:
        self._bytes -= self._states.pop(ids).nbytes
        self._sorted.remove(ids)

    @staticmethod
    def can_hold(cache: Any) -> bool:
        """Whether every layer keeps plain keys and values, of one shape, for every token."""
        if {type(layer).__name__ for layer in getattr(cache, "layers", ())} != {"DynamicLayer"}:
            return False
        states = [each for layer in cache.layers for each in (layer.keys, layer.values)]
        return len({getattr(each, "shape", None) for each in states}) == 1
