"""Training with the weights, gradients and optimiser state split over the ranks (FSDP2)."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from hetrlhf.runtime.lockstep import Lockstep
from hetrlhf.runtime.packed_model import PackedModel
from hetrlhf.runtime.sharding import shard
from hetrlhf.training import checkpoint_files


class ShardedStrategy(ModelParallelStrategy):
    """Data parallel over all ranks, with a `Lockstep` meeting before each of Lightning's collectives."""

    lockstep: Lockstep

    def __init__(self, reshard_after_forward: bool = True, timeout_minutes: float = 120) -> None:
        """
        Args:
            reshard_after_forward: false keeps gathered layers until their backward pass. Sampling is then
                far faster, and each rank needs room for the whole model in the compute dtype.
            timeout_minutes: how long a rank waits for the others, as while the first one saves.
        """
        super().__init__(timeout=timedelta(minutes=timeout_minutes))
        self.reshard_after_forward = reshard_after_forward

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False  # Lightning would not pass `weights_only` on

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def setup_environment(self) -> None:
        if not hasattr(self, "lockstep"):
            super().setup_environment()
            # Lightning's own mesh has a row for each machine.
            self.mesh = init_device_mesh(self.root_device.type, (self.world_size,))
            self.lockstep = Lockstep(self.root_device)

    def shard(self, models: Sequence[PackedModel]) -> None:
        for model in models:
            if not model.sharded:
                shard(model, self.mesh, self.lockstep, self.reshard_after_forward)

    def setup(self, trainer: Trainer) -> None:
        # FSDP reuses its gathered tensors, which inference mode forbids.
        trainer.validate_loop.inference_mode = trainer.test_loop.inference_mode = False
        super().setup(trainer)
        for weight in self._whole_weights():
            torch.distributed.broadcast(weight.detach(), src=0)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **options: Any) -> Any:
        def with_averaged_gradients() -> Any:
            loss = closure()
            self._average_whole_gradients()
            return loss

        loss = super().optimizer_step(optimizer, with_averaged_gradients, *args, **options)
        self.meet()  # whatever a hook has gathered since is now out of date
        return loss

    def meet(self) -> None:
        self.lockstep.meet()

    on_train_start = on_train_end = on_validation_end = on_test_end = meet

    def post_backward(self, closure_loss: Tensor) -> None:
        self.meet()

    def barrier(self, name: str | None = None) -> None:
        if hasattr(self, "lockstep"):
            self.meet()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self.barrier()
        return super().broadcast(obj, src)

    def reduce(self, tensor: Any, *args: Any, **options: Any) -> Tensor:
        self.barrier()
        return super().reduce(tensor, *args, **options)

    def all_gather(self, tensor: Tensor, *args: Any, **options: Any) -> Tensor:
        self.barrier()
        return super().all_gather(tensor, *args, **options)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self.meet()
        return self._module.state_dict()

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return optimizer.state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        checkpoint_files.write_sharded(checkpoint, Path(self.broadcast(filepath)), self._module.trainer)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        return checkpoint_files.read(Path(self.broadcast(checkpoint_path)), weights_only, in_pieces=True)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        own = self._module.state_dict()
        with torch.no_grad():
            for name, pieces in checkpoint["state_dict"].items():
                own[name].copy_(checkpoint_files.laid_out_like(own[name], pieces))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            state = {
                at: {name: checkpoint_files.laid_out_like(weights[at], each) for name, each in own.items()}
                for at, own in saved["state"].items()
            }
            optimizer.load_state_dict(saved | {"state": state})

    @property
    def _module(self) -> Any:
        return self.lightning_module

    def _whole_weights(self) -> list[Tensor]:
        """The trained weights that FSDP does not manage: heads, vectors and adapters."""
        return [p for p in self._module.parameters() if p.requires_grad and not isinstance(p, DTensor)]

    def _average_whole_gradients(self) -> None:
        self.meet()
        if weights := self._whole_weights():
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in weights]
            flat = torch.cat([gradient.flatten() for gradient in gradients]).div_(self.world_size)
            torch.distributed.all_reduce(flat)
            for weight, mean in zip(weights, flat.split([p.numel() for p in weights]), strict=True):
                weight.grad = mean.view_as(weight)
