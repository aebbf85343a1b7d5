"""Splitting a model's matrices over the ranks with FSDP2, and putting them together again."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from hetrlhf.runtime.lockstep import Lockstep
from hetrlhf.runtime.mapped import read_onto
from hetrlhf.runtime.packed_model import PackedModel


def is_sharded(name: str, weight: Tensor) -> bool:
    """Whether a backbone's weight is split. Every rank keeps the others whole, and in float32.

    Vectors are small. So are adapters, and ranks run different ones at the same time.
    """
    return weight.ndim > 1 and ".lora_" not in name


class _Root(nn.Module):
    """The unit for all that is outside the layers. It stays gathered, so the vocabulary head runs freely."""

    def __init__(self, models: Iterable[nn.Module], layers: list[nn.Module]) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)
        inside = {module for layer in layers for module in layer.modules()}
        self._outer = [module for module in self.models.modules() if module not in inside]

    def outer_weights(self) -> list[nn.Parameter]:
        return [weight for module in self._outer for weight in module.parameters(recurse=False)]

    def forward(self, run: Callable[[], Any]) -> Any:
        output = run()
        return output.clone() if isinstance(output, Tensor) else output  # FSDP warns of a view, as GPT-2's is


def shard(model: PackedModel, mesh: DeviceMesh, lockstep: Lockstep, reshard_after_forward: bool) -> None:
    """Shard `model` onto this rank's device a layer at a time. Its compute dtype is fixed from here on."""
    model.name_caches()
    layers = list(dict.fromkeys(layer for passes in model.sides for layer in passes.layers))
    root = _Root(model.children(), layers)
    # A layer's matrices travel as autocast would round them. Embeddings are not rounded, so the root is not.
    rounded = MixedPrecisionPolicy(model.passes.dtype, torch.float32, cast_forward_inputs=False)
    for layer in layers:
        whole = _read(layer, lockstep.device)
        fully_shard(
            layer,
            mesh=mesh,
            mp_policy=rounded,
            reshard_after_forward=reshard_after_forward,
            ignored_params=whole,
        )
    whole = _read(root, lockstep.device)
    unit = fully_shard(root, mesh=mesh, reshard_after_forward=False, ignored_params=whole)
    unit.set_reshard_after_backward(False, recurse=False)
    for module in root.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, read_onto(buffer, lockstep.device))
    lockstep.enrol(model.sides, root, layers)


@contextmanager
def gathered(model: nn.Module, wanted: bool) -> Iterator[None]:
    """Every rank enters. Where it is `wanted`, sharded weights are whole and on the CPU inside the block."""
    slots = [slot for slot in _slots(model) if isinstance(slot[2], DTensor)]
    whole = {}
    for weight in dict.fromkeys(weight for _, _, weight in slots):
        full = weight.detach().full_tensor()  # type: ignore[attr-defined]
        whole[weight] = nn.Parameter(full.cpu(), weight.requires_grad) if wanted else weight
    with ExitStack() as stack:
        for module, name, weight in slots:
            stack.callback(setattr, module, name, weight)
            setattr(module, name, whole[weight])
        yield


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def _read(unit: nn.Module, device: torch.device) -> set[nn.Parameter]:
    """Bring the weights not yet sharded onto `device`, ties intact. Returns those that stay whole."""
    read: dict[Tensor, nn.Parameter] = {}
    for module, name, weight in _slots(unit):
        if not isinstance(weight, DTensor):
            if weight not in read:
                read[weight] = nn.Parameter(read_onto(weight, device).contiguous(), weight.requires_grad)
            setattr(module, name, read[weight])
    return {weight for name, weight in unit.named_parameters() if not is_sharded(name, weight)}


def _slots(model: nn.Module) -> list[tuple[nn.Module, str, nn.Parameter]]:
    return [
        (module, name, weight)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
    ]
