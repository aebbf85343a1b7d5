"""From final states to the vocabulary, only where a response's tokens are predicted."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hetrlhf.functional.tokens import token_log_probabilities
from hetrlhf.runtime.packing import Pack
from hetrlhf.runtime.passes import Passes
from hetrlhf.runtime.tokens import count

_HELD_LOGITS = 2**27
_ROWS = 32  # CPU matmul kernels are compiled for each new shape, so row counts are rounded up


def logits_of(model: Any, passes: Passes, states: Tensor) -> Tensor:
    """What the causal language model's own forward does after its layers: [n, width] -> [n, vocabulary]."""
    with passes.autocast():
        logits = model.get_output_embeddings()(states)
    config = model.config
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    return logits if scale == 1 else logits * scale


def log_probabilities(
    model: Any, passes: Passes, states: Tensor, targets: Tensor, temperature: float
) -> Tensor:
    """[n, width], [n] -> [n]. Past one chunk, logits are made again in the backward pass and not kept."""

    def of_chunk(states: Tensor, targets: Tensor) -> Tensor:
        logits = logits_of(model, passes, torch.nn.functional.pad(states, (0, 0, 0, -len(states) % _ROWS)))
        padded = torch.nn.functional.pad(targets, (0, len(logits) - len(targets)))
        return token_log_probabilities(logits, padded, temperature)[: len(targets)]

    rows = max(_HELD_LOGITS // model.config.vocab_size // _ROWS, 1) * _ROWS
    if len(states) <= rows:
        return of_chunk(states, targets)
    chunks = zip(states.split(rows), targets.split(rows), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


def predicting_positions(pack: Pack) -> tuple[Tensor, Tensor]:
    """The distinct flat positions to read [n], and which of them predicts each response token [tokens]."""
    positions = [path[count(item.prompt) - 1 : -1] for item, path in zip(pack.items, pack.paths, strict=True)]
    wanted, which = np.unique(np.concatenate(positions), return_inverse=True)
    spare = np.setdiff1d(np.arange(pack.shape[0] * pack.shape[1]), wanted)[: -len(wanted) % _ROWS]
    return torch.from_numpy(np.concatenate([wanted, spare])), torch.from_numpy(which)
