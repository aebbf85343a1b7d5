"""Running a transformers model on a pack: whole, up to a layer, or from a layer on.

The model's own forward always runs, with its layers in place, so that positions, masks and scaling
are its own. Layers are cut short or skipped by standing in for their `forward` during the call.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hetrlhf.runtime import attention, pretrained, private
from hetrlhf.runtime.norms import fuse_norms
from hetrlhf.runtime.packing import Pack
from hetrlhf.runtime.products import fast_products

# Parts of a layer that act on each position alone and feed only that position.
_PER_POSITION = ("mlp", "q_proj", "o_proj")
# Parts whose output goes on to be multiplied. Autocast would round it again for each product.
_FEED_PRODUCTS = ("input_layernorm", "post_attention_layernorm", "ln_1", "ln_2", "rotary_emb")


@dataclass(frozen=True)
class Shortcuts:
    """Which ways of saving work are in use. `verify.safe_shortcuts` finds those that are exact."""

    packed: bool = False
    """One row holds each shared prefix once."""
    tiled: bool = False
    """Attention skips the masked parts of a packed row."""
    resumed: bool = False
    """The top layers start from stored states."""
    thinned: bool = False
    """The top layer runs only at the positions that are read."""


class _Route(NamedTuple):
    """How one pass goes through the model."""

    layers: range
    trunk: Tensor | None = None  # [rows, length, width], the output of the layers that are skipped
    read: Tensor | None = None  # the flat positions that the top layer is thinned to
    backend: str | None = None
    gates: Tensor | None = None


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
        self.response_segment = 0
        """The token type that the model was trained to see on the second text of a pair."""
        self.recomputes = False
        """Whether a layer keeps only its input, and runs again in the backward pass."""
        self.gate: Callable[[range, Callable[[], Any]], Any] | None = None
        """Set on a sharded model: it runs each pass, over these layers, once the other ranks are ready."""
        self.gates: Tensor | None = None
        """[rows or 1, rank]: what `gated` multiplies each row's LoRA activations by in the next passes."""
        self._present_gates: Tensor | None = None
        self.replicas: dict[int, Passes] = {}
        """By thread. They share weights but not modules, which a pass rewires."""
        self._rewrap: Callable[[Tensor], Any] = lambda states: states
        fuse_norms(model)
        for name, module in model.named_modules():
            if name.rpartition(".")[2] in _FEED_PRODUCTS:
                module.register_forward_hook(self._rounded)

    def trunk(self, pack: Pack, depth: int, shortcuts: Shortcuts) -> Tensor:
        """The output of the lowest `depth` layers: [positions, width], in the compute dtype."""
        with torch.no_grad():
            output = self._call(pack, shortcuts, _Route(range(depth)))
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
        `options` are as for `run`.
        """
        route = _Route(
            range(0 if trunk is None else depth, len(self.layers)),
            None if trunk is None else trunk.view(*pack.shape, -1),
            # Thinning would mix the rows, which may have gates of their own.
            read if shortcuts.thinned and (self.gates is None or len(self.gates) == 1) else None,
            options.pop("backend", None),
            self.gates,
        )
        return self._call(pack, shortcuts, route, **options).flatten(0, 1)[read].float()

    def run(self, backend: str | None = None, **inputs: Any) -> Tensor:
        """The model's final states [rows, length, width], with this attention function or its own."""
        return self._gated(_Route(range(len(self.layers)), backend=backend, gates=self.gates), inputs)

    def idle(self, layers: range) -> Callable[[], Any]:
        """The cheapest pass over these layers, for a rank that only has to take part."""
        ids = torch.zeros(1, 2, dtype=torch.long, device=self.model.device)
        trunk = ids.new_zeros(1, 2, self.model.config.hidden_size) if layers.start else None
        return partial(self._forward, _Route(layers, trunk), {"input_ids": ids})

    def autocast(self) -> torch.autocast:
        # A weight rounded in a gradient-free pass must not be reused in one with gradients.
        mixed = self.dtype != torch.float32
        return torch.autocast(self.model.device.type, self.dtype, enabled=mixed, cache_enabled=False)

    def gated(self, _module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        """A hook for the first matrix of a LoRA."""
        if (gates := self._present_gates) is None:
            return output
        return (output.reshape(len(gates), -1, gates.shape[1]) * gates[:, None].to(output)).view(output.shape)

    def _rounded(self, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return tuple(part.to(self.dtype) for part in output)
        return output.to(self.dtype) if output.is_floating_point() else output

    def _call(self, pack: Pack, shortcuts: Shortcuts, route: _Route, **options: Any) -> Any:
        device = self.model.device
        inputs: dict[str, Any] = {"input_ids": pack.input_ids().to(device)}
        if pack.packed:
            if shortcuts.tiled and not route.backend:
                route = route._replace(backend=attention.NAME)
            inputs["position_ids"] = pack.position_ids().to(device)
            inputs["attention_mask"] = self._masks(pack, route)
        else:
            inputs["attention_mask"] = pack.padding_mask().to(device)
            if self.response_segment:
                inputs["token_type_ids"] = pack.segment_ids(self.response_segment).to(device)
        with nullcontext() if self.gate else fast_products(device, self.dtype):
            return self._gated(route, inputs | options)

    def _gated(self, route: _Route, inputs: dict[str, Any]) -> Any:
        forward = partial(self._forward, route, inputs)
        return self.gate(route.layers, forward) if self.gate else forward()

    def _forward(self, route: _Route, inputs: dict[str, Any]) -> Any:
        """The final states or, if the route ends early, its last layer's output."""
        first, stop = route.layers.start, route.layers.stop
        with self._rewired(route), self.autocast(), ExitStack() as stack:
            if route.trunk is not None:
                output = self._rewrap(route.trunk.float())
                for layer in self.layers[:first]:
                    stack.enter_context(private.skipped(layer, output))
            if stop < len(self.layers):
                stack.enter_context(self.layers[stop - 1].register_forward_hook(_leave))
            if self.recomputes and torch.is_grad_enabled():
                for layer in self.layers[first:]:
                    stack.enter_context(private.replaced(layer, "forward", self._recomputed(layer, route)))
            try:
                return self.model(**inputs).last_hidden_state
            except _Reached as reached:
                return reached.args[0]

    @contextmanager
    def _rewired(self, route: _Route) -> Iterator[None]:
        """What changes the inside of a layer."""
        with private.attending_by(self.model.config, route.backend), ExitStack() as stack:
            stack.enter_context(private.replaced(self, "_present_gates", route.gates))
            if route.read is not None:
                for name, module in self.layers[-1].named_modules():
                    if name.rpartition(".")[2] in _PER_POSITION:
                        thinned = partial(_only_at, route.read, module.forward)
                        stack.enter_context(private.replaced(module, "forward", thinned))
            yield

    def _recomputed(self, layer: nn.Module, route: _Route) -> Callable[..., Any]:
        """By the backward pass the route is undone, and another adapter may be in use."""
        adapter = pretrained.active_adapter(layer)

        @contextmanager
        def as_it_ran() -> Iterator[None]:
            with self._rewired(route), pretrained.using_adapter(layer, adapter):
                yield

        return partial(
            checkpoint, layer.forward, use_reentrant=False, context_fn=lambda: (nullcontext(), as_it_ran())
        )

    def _masks(self, pack: Pack, route: _Route) -> Any:
        """A model takes a ready-made mask as it is, so its sliding window has to be drawn in here."""
        window = getattr(self.model.config, "sliding_window", None)
        layer_types = set(getattr(self.model.config, "layer_types", None) or ())
        masks = {}
        for kind in layer_types or {"sliding_attention" if window else "full_attention"}:
            own = window if kind == "sliding_attention" else None
            layout = attention.Layout(pack, own, self.dtype, route.read, self.layers[-1])
            masks[kind] = layout.carrier() if route.backend else layout.mask[None, None]
        return masks if len(masks) > 1 else masks.popitem()[1]


def _leave(_layer: nn.Module, _inputs: Any, output: Any) -> None:
    raise _Reached(output)


def _only_at(read: Tensor, forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    output = forward(states.flatten(0, 1)[read][None])[0]
    everywhere = output.new_zeros(states.shape[0] * states.shape[1], output.shape[-1])
    return everywhere.index_copy(0, read, output).unflatten(0, states.shape[:2])
