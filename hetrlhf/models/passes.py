"""Running a transformers model on a pack: whole, up to a layer, or from a layer on.

The model's own forward always runs, with its layers in place, so that positions, masks and scaling
are its own. Layers are cut short or skipped by standing in for their `forward` during the call.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hetrlhf.models import attention
from hetrlhf.models.packing import Pack

# Parts of a layer that act on each position alone and feed only that position.
_PER_POSITION = ("mlp", "q_proj", "o_proj")
# Parts whose output goes on to be multiplied. Autocast would round it again for each product.
_FEED_PRODUCTS = ("input_layernorm", "post_attention_layernorm", "ln_1", "ln_2", "rotary_emb")


@dataclass(frozen=True)
class Shortcuts:
    """Which ways of saving work are in use. `verify.safe_shortcuts` finds those that are exact."""

    packed: bool = False
    """One row holds each prompt once."""
    tiled: bool = False
    """Attention skips the masked parts of a packed row."""
    resumed: bool = False
    """The top layers start from stored states."""
    thinned: bool = False
    """The top layer runs only at the positions that are read."""


class _Reached(Exception):
    """Carries a layer's output out of the model's forward."""


def find_layers(model: nn.Module) -> list[nn.Module]:
    """The stack of transformer layers, or an empty list if the model has no plain stack."""
    depth = getattr(model.config, "num_hidden_layers", None)
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return next((list(stack) for stack in stacks if len(stack) == depth), [])


class Passes:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.layers = find_layers(model)
        self.dtype = torch.float32
        self._rewrap: Callable[[Tensor], Any] = lambda states: states
        for name, module in model.named_modules():
            if name.rpartition(".")[2] in _FEED_PRODUCTS:
                module.register_forward_hook(self._rounded)

    def trunk(self, pack: Pack, depth: int, shortcuts: Shortcuts) -> Tensor:
        """The output of the lowest `depth` layers: [positions, width], in the compute dtype."""

        def stop(_layer: nn.Module, _inputs: Any, output: Any) -> None:
            raise _Reached(output)

        try:
            with torch.no_grad(), self.layers[depth - 1].register_forward_hook(stop):
                self._call(pack, shortcuts, None)
        except _Reached as reached:
            (output,) = reached.args
        if not isinstance(output, Tensor):
            padding = (None,) * (len(output) - 1)
            self._rewrap, output = (lambda states: (states, *padding)), output[0]
        return output.flatten(0, 1).to(self.dtype)

    def top(
        self,
        pack: Pack,
        shortcuts: Shortcuts,
        read: Tensor,
        trunk: Tensor | None = None,
        depth: int = 0,
        **options: Any,
    ) -> Tensor:
        """Final states at the flat positions `read` [n]: [n, width] float32.

        `trunk` [positions, width] is the output of the lowest `depth` layers, which are then skipped.
        `options` go to `run`.
        """
        with ExitStack() as stack:
            if trunk is not None:
                output = self._rewrap(trunk.float().view(*pack.shape, -1))
                for layer in self.layers[:depth]:
                    stack.enter_context(_standing_in(layer, lambda *_, **__: output))
            if shortcuts.thinned:
                for name, module in self.layers[-1].named_modules():
                    if name.rpartition(".")[2] in _PER_POSITION:
                        stack.enter_context(_standing_in(module, partial(_only_at, read, module.forward)))
            states = self._call(pack, shortcuts, read if shortcuts.thinned else None, **options)
        return states.flatten(0, 1)[read].float()

    def run(self, backend: str | None = None, **inputs: Any) -> Tensor:
        """The model's final states [rows, length, width], with this attention function or its own."""
        config = self.model.config
        own = config._attn_implementation
        try:
            config._attn_implementation = backend or own
            with self.autocast():
                return self.model(**inputs).last_hidden_state
        finally:
            config._attn_implementation = own

    def autocast(self) -> torch.autocast:
        # A weight rounded in a gradient-free pass must not be reused in one with gradients.
        mixed = self.dtype != torch.float32
        return torch.autocast(self.model.device.type, self.dtype, enabled=mixed, cache_enabled=False)

    def _rounded(self, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return tuple(part.to(self.dtype) for part in output)
        return output.to(self.dtype) if output.is_floating_point() else output

    def _call(self, pack: Pack, shortcuts: Shortcuts, read: Tensor | None, **options: Any) -> Tensor:
        device = self.model.device
        inputs: dict[str, Any] = {"input_ids": pack.input_ids().to(device)}
        if pack.packed:
            positions = pack.position_ids()
            inputs |= {
                "position_ids": positions.to(device),
                "attention_mask": self._masks(pack, positions, read),
            }
        else:
            inputs["attention_mask"] = pack.padding_mask().to(device)
        if pack.packed and shortcuts.tiled:
            inputs["backend"] = attention.NAME
        return self.run(**inputs | options)

    def _masks(self, pack: Pack, positions: Tensor, read: Tensor | None) -> Any:
        """A model takes a ready-made mask as it is, so its sliding window has to be drawn in here."""
        window = getattr(self.model.config, "sliding_window", None) or 0
        layer_types = set(getattr(self.model.config, "layer_types", None) or ())
        visible = pack.visibility()
        masks = {}
        for kind in layer_types or {"sliding_attention" if window else "full_attention"}:
            near = kind != "sliding_attention" or positions.T - positions < window
            masks[kind] = attention.block_mask(visible & near, self.dtype, read, self.layers[-1])
        return masks if len(masks) > 1 else masks.popitem()[1]


@contextmanager
def _standing_in(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def _only_at(read: Tensor, forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    output = forward(states.flatten(0, 1)[read][None])[0]
    everywhere = output.new_zeros(states.shape[0] * states.shape[1], output.shape[-1])
    return everywhere.index_copy(0, read, output).unflatten(0, states.shape[:2])
