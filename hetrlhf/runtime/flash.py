"""Attention over a packed row by FlashAttention's kernel for sequences of unequal length.

Each branch of the tree is one sequence of queries, whose keys are its path from the root. The kernel lines a
causal mask up with the last key, so no mask is made, nothing is compiled, and hidden keys cost nothing.
"""

import logging
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hetrlhf.runtime import private
from hetrlhf.runtime.packing import Pack
from hetrlhf.runtime.tokens import Tokens, to_bytes

logger = logging.getLogger(__name__)

_TOLERANCE = 0.02  # rounding to bfloat16 gives 0.003, and a mask that is off by one key 0.1


class Sequences(NamedTuple):
    keys: Tensor  # [keys], the positions that each sequence attends to, one sequence after another
    query_starts: Tensor  # [sequences + 1] int32, as is the next
    key_starts: Tensor
    most_queries: int
    most_keys: int
    window: int | None

    @classmethod
    def of(cls, pack: Pack, window: int | None, device: torch.device) -> Self:
        padding = np.arange(pack.spans[-1].stop, pack.shape[1])
        added = [*(span.stop - span.start for span in pack.spans), len(padding)]
        keys = [path for path, own in zip([*pack.paths, padding], added, strict=True) if own]
        lengths = np.array([[0, *filter(None, added)], [0, *map(len, keys)]])
        starts = torch.from_numpy(lengths.cumsum(1, dtype=np.int32)).to(device)
        most_queries, most_keys = lengths.max(1).tolist()
        positions = torch.from_numpy(np.concatenate(keys)).to(device)
        return cls(positions, starts[0], starts[1], most_queries, most_keys, window)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """[length, heads, d], and [length, key heads, d] twice -> [length, heads, d]."""
        key, value = key.index_select(0, self.keys), value.index_select(0, self.keys)
        starts, longest = (self.query_starts, self.key_starts), (self.most_queries, self.most_keys)
        return private.flash_attention(query.contiguous(), key, value, starts, longest, self.window, scale)


@cache
def is_exact(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Whether the kernel runs here on heads of this `width`, with a plain mask's output and gradients."""
    if device.type != "cuda" or dtype == torch.float32:
        return False
    sizes = ((20, 9), (15, 14), (25, 11))  # they fill the row, since the two treat padding differently
    pack = Pack([Tokens(to_bytes([1] * n), to_bytes([2] * m)) for n, m in sizes], packed=True)
    # The first call may come from inside a pass that keeps no gradients, or one that is checkpointed.
    untouched = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), untouched:
        try:
            if all(_agrees(pack, window, device, dtype, width) for window in (None, 6)):
                return True
        except RuntimeError as error:  # an older GPU, or a head size that the kernel lacks
            logger.debug(error)
    logger.warning("FlashAttention is not available for this model on this GPU, so attention is slower.")
    return False


def _agrees(pack: Pack, window: int | None, device: torch.device, dtype: torch.dtype, width: int) -> bool:
    drawn = torch.randn(pack.shape[1], 12, width, generator=torch.Generator().manual_seed(0)).to(dtype)
    inputs, upstream = drawn[:, :8].float().requires_grad_(), drawn[:, 8:].float()
    query, key, value = inputs.transpose(0, 1).split([4, 2, 2])
    key, value = key.repeat_interleave(2, 0), value.repeat_interleave(2, 0)
    expected = scaled_dot_product_attention(query, key, value, pack.visibility(window)).transpose(0, 1)
    query, key, value = inputs.to(device, dtype).split([4, 2, 2], 1)
    actual = Sequences.of(pack, window, device).attend(query, key, value, width**-0.5).float().cpu()
    found, wanted = (
        torch.cat([output.detach(), *torch.autograd.grad(output, inputs, upstream)], 1)
        for output in (actual, expected)
    )
    return bool((found - wanted).norm() <= _TOLERANCE * wanted.norm())
