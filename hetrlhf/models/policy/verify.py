"""Start-up checks that only a policy needs."""

from typing import Any

import torch

from hetrlhf.errors import InputError
from hetrlhf.models.policy.vocabulary import logits_of
from hetrlhf.runtime import verify
from hetrlhf.runtime.devices import exact_float32
from hetrlhf.runtime.passes import Passes

# In bfloat16, SmolLM2 is 0.001 from itself, and pythia-70m, whose logits are near 1,000, is 1.7.
_MOST_KL_A_TOKEN = 0.01
_PROBE = (
    "The old bridge was closed for repairs, so the children walked to school by the long road. On the way "
    "they counted birds, and argued about who could run fastest."
)


@torch.no_grad()
@exact_float32()
def require_plain_language_model(model: Any, passes: Passes, name: str) -> None:
    ids = torch.tensor([[5, 6, 7]], device=model.device)
    logits = logits_of(model, passes, passes.run(input_ids=ids)[0])
    if not verify.is_causal(passes) or not verify.agree(logits, model(input_ids=ids).logits[0]):
        raise InputError(
            f"backbone {name}: a policy needs a causal language model whose logits are a linear map of "
            f"its final states, which this {model.config.model_type} model is not"
        )


@torch.no_grad()
def is_faithful(model: Any, tokenizer: Any, wanted: torch.dtype) -> bool:
    """Whether this float32 model is still the same policy when it multiplies in `wanted`."""
    ids = tokenizer(_PROBE, return_tensors="pt")["input_ids"][:, :32].to(model.device)
    exact = model(input_ids=ids).logits[0].log_softmax(-1)
    with torch.autocast(ids.device.type, wanted, cache_enabled=False):
        rounded = model(input_ids=ids).logits[0].float().log_softmax(-1)
    return bool((exact.exp() * (exact - rounded)).sum(-1).mean() <= _MOST_KL_A_TOKEN)
