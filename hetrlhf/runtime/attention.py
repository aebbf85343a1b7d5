"""Attention over a packed row in tiles, skipping the keys that a tile of queries cannot see."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from hetrlhf.runtime.packing import ALIGNMENT

NAME = "hetrlhf_tiles"
_CPU_TILE = 128
_LONGEST_BY_MATMUL = 1536


class Tile(NamedTuple):
    keys: slice
    mask: Tensor  # [queries, keys], additive


class Tiling:
    """One mask's tiles, worked out once for all layers."""

    def __init__(self, visible: Tensor, mask: Tensor, read: Tensor | None, top_layer: nn.Module) -> None:
        self.visible, self.mask, self.read = visible, mask[0, 0], read
        self.top_modules = set(top_layer.modules())

    @cached_property
    def tiles(self) -> list[Tile]:
        length = len(self.visible)
        size = _CPU_TILE if self.mask.device.type == "cpu" else length
        tiles = []
        for start in range(0, length, size):
            queries = slice(start, min(start + size, length))
            first = int(self.visible[queries].view(torch.uint8).amax(0).argmax()) // ALIGNMENT * ALIGNMENT
            keys = slice(first, queries.stop)
            tiles.append(Tile(keys, self.mask[queries, keys].contiguous()))
        return tiles


def block_mask(visible: Tensor, dtype: torch.dtype, read: Tensor | None, top_layer: nn.Module) -> Tensor:
    """An additive [1, 1, length, length] mask that any attention backend takes, carrying its tiling.

    `read` [n], if given, lists the only positions whose output of `top_layer` matters.
    """
    device = next(top_layer.parameters()).device
    # By arithmetic on bytes, since torch's boolean kernels are not vectorised on a CPU.
    mask = visible.view(torch.uint8).to(device, dtype).sub_(1).mul_(torch.finfo(dtype).max)[None, None]
    mask.tiling = Tiling(visible, mask.detach(), read, top_layer)  # type: ignore[attr-defined]
    return mask


def tiled_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, length, d] -> [1, length, heads, d]."""
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("tiled attention has no soft cap, sinks or position bias")
    tiling: Tiling = attention_mask.tiling  # type: ignore[attr-defined]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    dtype = tiling.mask.dtype
    query, key, value = query[0].to(dtype), key[0].to(dtype), value[0].to(dtype)
    if tiling.read is not None and module in tiling.top_modules:
        read = _attend(query[:, tiling.read], key, value, tiling.mask[tiling.read], scale)
        return read.new_zeros(query.shape[1], *read.shape[1:]).index_copy(0, tiling.read, read)[None], None
    queries = query.split([len(tile.mask) for tile in tiling.tiles], dim=1)
    outputs = [
        _attend(part, key[:, tile.keys], value[:, tile.keys], tile.mask, scale)
        for part, tile in zip(queries, tiling.tiles, strict=True)
    ]
    return torch.cat(outputs)[None], None


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """[heads, queries, d], [key heads, keys, d] twice, [queries, keys] -> [queries, heads, d]."""
    heads, length, width = query.shape
    if query.is_cpu and query.dtype == torch.bfloat16 and key.shape[1] <= _LONGEST_BY_MATMUL:
        # The CPU's fused kernel does not use bf16 matmul instructions; these products do.
        grouped = query.reshape(len(key), -1, width)
        logits = torch.baddbmm(mask.repeat(heads // len(key), 1), grouped, key.mT, alpha=scale)
        output = torch.bmm(logits.softmax(-1), value).view(heads, length, -1)
    else:
        key, value = (part.repeat_interleave(heads // len(key), dim=0) for part in (key, value))
        output = nn.functional.scaled_dot_product_attention(
            query[None], key[None], value[None], attn_mask=mask, scale=scale
        )[0]
    return output.transpose(0, 1)


AttentionInterface.register(NAME, tiled_attention)
