"""What a policy's samples are like: their length, their distance from the reference, and who likes them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hetrlhf.models.policy.model import REFERENCE, Policy, Request
from hetrlhf.models.policy.sampling import Samples
from hetrlhf.runtime.tokens import Tokens


@torch.no_grad()
def log_ratios(policy: Policy, items: Sequence[Tokens], member: int) -> Tensor:
    """log(policy / reference) of each response, on the CPU: [items]. Over samples, its mean is the KL."""
    own, reference = policy.read([Request(items, member), Request(items, REFERENCE)])
    return (own - reference).sum((1, 2)).cpu()


def sample_metrics(samples: Samples, ratios: Tensor) -> dict[str, Tensor]:
    """Each is [prompts, samples]; `ratios` holds the samples' `log_ratios`."""
    finished = samples.finished.float()
    return {"kl": ratios.view_as(finished), "length": samples.lengths.float(), "eos_rate": finished}
