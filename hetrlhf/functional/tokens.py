"""From a language model's logits to log probabilities and samples, in float32 whatever the logits are in."""

from typing import Any

import torch
from torch import Tensor

_CPU_BLOCK = 2**19  # logits widened at a time, so that they stay in the processor's cache
_GPU_BLOCK = 2**26
_BUCKET = 256


def token_log_probabilities(logits: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """log softmax(logits / temperature) at each target: [n, vocabulary], [n] -> [n]."""
    return _LogProbability.apply(logits, targets, temperature)


def sample_tokens(logits: Tensor, uniforms: Tensor, temperature: float = 1.0) -> Tensor:
    """The token at each quantile of softmax(logits / temperature): [n, vocabulary], [n] -> [n].

    Temperature 0 takes the likeliest. A row's token depends on its own uniform, and not on the batch.
    """
    if temperature == 0:
        return logits.argmax(-1)
    rows = _block_rows(logits)
    blocks = zip(logits.split(rows), uniforms.double().split(rows), strict=True)
    return torch.cat([_quantile(_scaled(block, temperature).softmax(-1), own) for block, own in blocks])


def most_likely(logits: Tensor, temperature: float, top_k: int | None, top_p: float | None) -> Tensor:
    """-inf but for the `top_k` best, and of those the fewest that make up `top_p`: [n, vocabulary] twice."""
    if not temperature or (top_k is None and top_p is None):
        return logits
    best = logits.topk(min(top_k or logits.shape[1], logits.shape[1])).values
    chances = _scaled(best, temperature).softmax(-1)
    kept = (chances.cumsum(-1) - chances < (top_p or torch.inf)).sum(-1, keepdim=True)
    return logits.masked_fill(logits < best.gather(1, kept.clamp(min=1) - 1), -torch.inf)


def _quantile(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Finds a bucket of tokens first: a running sum over the whole vocabulary is slow, and loses digits."""
    if spare := -probabilities.shape[1] % _BUCKET:
        probabilities = torch.nn.functional.pad(probabilities, (0, spare))
    buckets = probabilities.unflatten(1, (-1, _BUCKET))
    bucket, rest = _search(buckets.sum(-1), uniforms)
    inside = buckets.take_along_dim(bucket[:, None, None], 1)[:, 0]
    return bucket * _BUCKET + _search(inside, rest)[0]


def _search(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The cell that each quantile falls in, never an empty one, and how far into that cell it falls."""
    ends = masses.double().cumsum(-1)
    point = uniforms[:, None].clamp(0, 1 - 1e-12) * ends[:, -1:]
    cell = torch.searchsorted(ends, point, right=True).clamp(max=masses.shape[1] - 1)
    return cell[:, 0], (1 - (ends.gather(1, cell) - point) / masses.gather(1, cell))[:, 0]


def _scaled(logits: Tensor, temperature: float) -> Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return wide if temperature == 1 else wide / temperature


def _block_rows(logits: Tensor) -> int:
    return max((_CPU_BLOCK if logits.is_cpu else _GPU_BLOCK) // logits.shape[1], 1)


class _LogProbability(torch.autograd.Function):
    """Keeps only the logits for the backward pass, where autograd would keep a float32 copy as well."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        context.save_for_backward(logits, targets)
        context.temperature, rows = temperature, _block_rows(logits)
        blocks = zip(logits.split(rows), targets[:, None].split(rows), strict=True)
        chosen = [_scaled(block, temperature).log_softmax(-1).gather(1, own) for block, own in blocks]
        return torch.cat(chosen)[:, 0]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        logits, targets = context.saved_tensors
        scaled, result = gradients[0][:, None] / context.temperature, torch.empty_like(logits)
        columns = (logits, targets[:, None], scaled, result)
        for block, own, upstream, out in zip(*(c.split(_block_rows(logits)) for c in columns), strict=True):
            out.copy_(
                _scaled(block, context.temperature).softmax(-1).mul_(-upstream).scatter_add_(1, own, upstream)
            )
        return result, None, None
