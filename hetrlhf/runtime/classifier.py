"""A reward checkpoint's own head, as a function of one vector of its final states."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from hetrlhf.runtime.mapped import read_onto

_TOLERANCE = 1e-4


class _Given(nn.Module):
    """Stands in for a classifier's base model: its inputs are already the final states."""

    def __init__(self, pooler: nn.Module | None) -> None:
        super().__init__()
        self.pooler = pooler

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        if isinstance(self.pooler, nn.Linear):  # ALBERT keeps the activation apart
            pooled = self.pooler(inputs_embeds[:, 0]).tanh()
        else:
            pooled = self.pooler and self.pooler(inputs_embeds)
        return BaseModelOutputWithPoolingAndCrossAttentions(inputs_embeds, pooled)


class Classifier:
    """Frozen, whole and in float32. It is no `nn.Module`, so nothing that trains, rounds or shards finds it.

    It takes the `stock` model apart. A ValueError says that its logits could not be reproduced.
    """

    reads: Literal["first", "last", "all"]
    """The token of the input whose state it takes, or their mean."""

    @torch.no_grad()
    def __init__(self, stock: Any) -> None:
        base, config = stock.base_model, stock.config
        if config.num_labels > 2:
            raise ValueError(f"it has {config.num_labels} labels, and a reward has 1 or 2")
        ids = torch.tensor([[at for at in range(5, 12) if at != config.pad_token_id]], device=stock.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        expected, states = stock(**inputs).logits, base(**inputs).last_hidden_state[0]
        self._stock, self._given = stock, _Given(copy.deepcopy(getattr(base, "pooler", None)))
        self._offset = float(getattr(config, "reward_offset", 0))
        setattr(stock, stock.base_model_prefix, self._given)
        for module in stock.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(read_onto(weight, states.device), requires_grad=False))
        try:
            errors = (self._logits(torch.stack([states[-1], states[0], states.mean(0)])) - expected).norm(
                dim=1
            )
        except Exception as error:  # a head may want more of its base in any way at all
            raise ValueError(f"it does not run on the final states alone ({error})") from None
        if not errors.min() <= _TOLERANCE * (1 + expected.norm()):
            raise ValueError("it reads more than the first state, the last, or their mean")
        self.reads = ("last", "first", "all")[int(errors.argmin())]

    def __call__(self, states: Tensor) -> Tensor:
        """The one logit or, of two, the second's log odds: [items, hidden] float32 -> [items, 1]."""
        if not len(states):
            return states[:, :1]
        with torch.autocast(states.device.type, enabled=False):
            logits = self._logits(states)
        return (logits.diff() if logits.shape[1] == 2 else logits) + self._offset

    @contextmanager
    def on(self, base: Any) -> Iterator[Any]:
        """The stock model again, on these weights."""
        stock, pooler = self._stock.cpu(), getattr(base, "pooler", None)
        setattr(stock, stock.base_model_prefix, base)
        if pooler is not None:  # the base's own may have been rounded
            base.pooler = self._given.pooler
        try:
            yield stock
        finally:
            setattr(stock, stock.base_model_prefix, self._given)
            if pooler is not None:
                base.pooler = pooler

    def _logits(self, states: Tensor) -> Tensor:
        stock = self._stock.to(states.device)
        if isinstance(getattr(stock, "score", None), nn.Module):  # every causal classifier's
            return stock.score(states)
        mask = torch.ones(len(states), 1, dtype=torch.long, device=states.device)
        return stock(inputs_embeds=states[:, None], attention_mask=mask).logits
