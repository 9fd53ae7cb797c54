"""`envyard`, with stand-ins for the two things for which TRL's asynchronous trainer needs a GPU."""

from itertools import pairwise
from types import SimpleNamespace

import torch
from torch.nn.attention.bias import causal_lower_right
from trl.trainer import async_grpo_trainer


def attend(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    parts = []
    for (a, b), (c, d) in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        heads = [each.transpose(0, 1)[None] for each in (query[a:b], key[c:d], value[c:d])]
        mask = causal_lower_right(b - a, d - c)
        mixed = torch.nn.functional.scaled_dot_product_attention(
            *heads, mask, scale=softmax_scale, enable_gqa=True
        )
        parts.append(mixed[0].transpose(0, 1))
    return torch.cat(parts)


if __name__ == "__main__":
    from envyard.cli import main

    async_grpo_trainer._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=attend)
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None
    main()
