"""Attention over a packed row, skipping the keys that a query cannot see: in tiles, or by FlashAttention."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from hetrlhf.runtime import flash
from hetrlhf.runtime.packing import ALIGNMENT, Pack

NAME = "hetrlhf_tiles"
_CPU_TILE, _GPU_TILE = 128, 512
_LONGEST_BY_MATMUL = 1536


class Tile(NamedTuple):
    keys: Tensor  # [keys], the positions that some query of the tile sees
    mask: Tensor  # [queries, keys], additive


class Layout:
    """What each token of a pack sees, in the form that a kernel wants, worked out once for all layers.

    `read` [n], if given, lists the only positions whose output of `top_layer` matters.
    """

    def __init__(
        self, pack: Pack, window: int | None, dtype: torch.dtype, read: Tensor | None, top_layer: nn.Module
    ) -> None:
        self.pack, self.window, self.dtype, self.read = pack, window, dtype, read
        self.device = next(top_layer.parameters()).device
        self.top_modules = set(top_layer.modules())

    def carrier(self) -> Tensor:
        """Stands in for the mask, and takes this layout through the model to `tiled_attention`."""
        length = self.pack.shape[1]
        empty = torch.zeros((), dtype=self.dtype, device=self.device).expand(1, 1, length, length)
        empty.layout_of_pack = self  # type: ignore[attr-defined]
        return empty

    @cached_property
    def visible(self) -> Tensor:
        """[length, length] bytes, since torch's boolean kernels are not vectorised on a CPU."""
        return self.pack.visibility(self.window).view(torch.uint8)

    @cached_property
    def mask(self) -> Tensor:
        """[length, length], additive, as any attention backend takes it."""
        return self.additive(self.visible)

    def additive(self, visible: Tensor) -> Tensor:
        return visible.to(self.device).to(self.dtype).sub_(1).mul_(torch.finfo(self.dtype).max)

    @cached_property
    def tiles(self) -> list[Tile]:
        length, size = len(self.visible), _CPU_TILE if self.device.type == "cpu" else _GPU_TILE
        tiles = []
        for start in range(0, length, size):
            queries = slice(start, min(start + size, length))
            seen = self.visible[queries].amax(0)
            wanted = -(-int(seen.sum()) // ALIGNMENT) * ALIGNMENT
            keys = seen.argsort(descending=True, stable=True)[:wanted]
            tiles.append(
                Tile(keys.to(self.device), self.additive(self.visible[queries].index_select(1, keys)))
            )
        return tiles

    @cached_property
    def sequences(self) -> flash.Sequences:
        return flash.Sequences.of(self.pack, self.window, self.device)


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
    layout: Layout = attention_mask.layout_of_pack  # type: ignore[attr-defined]
    width = query.shape[-1]
    scale = width**-0.5 if scaling is None else scaling
    query, key, value = (part.squeeze(0).to(layout.dtype) for part in (query, key, value))
    if value.shape[-1] == width and flash.is_exact(layout.device, layout.dtype, width):
        query, key, value = (part.transpose(0, 1) for part in (query, key, value))
        return layout.sequences.attend(query, key, value, scale)[None], None
    if layout.read is not None and module in layout.top_modules:
        read = _attend(
            query[:, layout.read], key, value, layout.additive(layout.visible[layout.read.cpu()]), scale
        )
        return read.new_zeros(query.shape[1], *read.shape[1:]).index_copy(0, layout.read, read)[None], None
    queries = query.split([len(tile.mask) for tile in layout.tiles], dim=1)
    outputs = [
        _attend(part, key.index_select(1, tile.keys), value.index_select(1, tile.keys), tile.mask, scale)
        for part, tile in zip(queries, layout.tiles, strict=True)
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
