"""Taking a step in parts, so that memory depends on the size of a pass and not on the batch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from hetrlhf.errors import InputError
from hetrlhf.feedback.records import Feedback, group_indices
from hetrlhf.feedback.threads import conversations
from hetrlhf.runtime.packing import encoded_length, runs, shared_lengths
from hetrlhf.runtime.sharding import local
from hetrlhf.training.bank import TokenBank
from hetrlhf.training.strategy import ShardedStrategy


def parts_of_step(feedback: Feedback, bank: TokenBank) -> list[Feedback]:
    """Whole conversations, as many in each part as fit one pass. Those that begin alike go together."""
    groups = group_indices(conversations(feedback))
    items = [bank.tokens_of(feedback.select(own)) for own in groups]
    openings = [min((item.prompt for item in own), default=b"") for own in items]
    order, packed = sorted(range(len(groups)), key=openings.__getitem__), bank.backbone.shortcuts.packed
    sizes = [encoded_length(items[at], packed) for at in order]
    shared = shared_lengths([openings[at] if packed else b"" for at in order])
    parts = runs(sizes, shared, bank.backbone.pass_tokens)
    return [feedback.select(np.concatenate([groups[at] for at in order[part]])) for part in parts]


class StepInParts(LightningModule):
    """Lets `training_step` backpropagate all but its last part, and keeps Lightning's optimisation.

    Clipping, accumulation and loss scaling work as usual. DDP reduces once, in the last part's backward.
    """

    def backward_in_parts(
        self, losses: Sequence[Callable[[], Tensor]], weight: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Backpropagate each loss [], times `weight`, as soon as it is made, which frees its activations.

        Returns the last one, which is left to Lightning, and the detached sum of all.
        """
        last = total = torch.zeros((), device=self.device)
        # The Trainer's autocast is for the backbone, which applies its own; heads and losses are in float32.
        with torch.autocast(self.device.type, enabled=False):
            for at, loss in enumerate(losses, 1):
                last = loss() * weight
                total = total + last.detach()
                if at < len(losses):
                    share = last / self.trainer.accumulate_grad_batches
                    self.backward(self.trainer.precision_plugin.pre_backward(share, self))
        if not total.isfinite():  # before the update, so that the last checkpoint is of good weights
            raise InputError(
                f"the loss is not finite at step {self.global_step} ({total.item()}): the weights have "
                "diverged, or the precision overflows; lower the learning rate. The last checkpoint stays"
            )
        return last, total

    def backward(self, loss: Tensor, *args: Any, **options: Any) -> None:
        super().backward(loss, *args, **options)
        if isinstance(self.trainer.strategy, ShardedStrategy):
            self.trainer.strategy.lockstep.backward()

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        if gradient_clip_val and gradient_clip_val > 0:
            scaler = getattr(self.trainer.precision_plugin, "scaler", None)
            if scaler is not None and optimizer.defaults.get("fused"):  # Lightning unscales for the others
                scaler.unscale_(optimizer)
            _clip_gradients(optimizer, gradient_clip_val, by_value=gradient_clip_algorithm == "value")

    def optimizer_zero_grad(self, *_: Any) -> None:
        """Lightning calls this after `training_step`, when it would wipe the early parts."""

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        optimizer.step(closure=optimizer_closure)
        optimizer.zero_grad()


@torch.no_grad()
def _clip_gradients(optimizer: torch.optim.Optimizer, limit: float, by_value: bool) -> None:
    """Lightning can clip neither a sharded gradient nor, under mixed precision, a fused optimiser's."""
    weights = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    if by_value:
        for weight in weights:
            local(weight.grad).clamp_(-limit, limit)
        return
    split, whole = ([p for p in weights if isinstance(p, DTensor) == kind] for kind in (True, False))
    of_split, of_whole = (get_total_norm([local(p.grad) for p in part]).square() for part in (split, whole))
    if split:
        torch.distributed.all_reduce(of_split)
    for part in (split, whole):
        clip_grads_with_norm_(part, limit, (of_split + of_whole).sqrt())
