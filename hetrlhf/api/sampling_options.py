"""What `generate` and `evaluate` share about sampling a policy."""

import copy
import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hetrlhf.errors import InputError
from hetrlhf.models.config import BackboneConfig
from hetrlhf.runs.manifest import is_run, trusts_remote_code
from hetrlhf.runtime.config import Precision

if TYPE_CHECKING:
    from hetrlhf.models.policy import Policy

type PolicyRun = str | Path | Policy

logger = logging.getLogger(__name__)

MOST_SAMPLES = 100_000
_NEW_TOKENS = 64
_SAMPLES_AT_A_TIME = 4096
_PLAIN_MODEL_LENGTH = 8192


def check_sampling(
    samples: int,
    new_tokens: int | None,
    temperature: float | None,
    seed: int,
    top_k: int | None = None,
    top_p: float | None = None,
) -> None:
    if not 1 <= samples <= MOST_SAMPLES:
        raise InputError(f"a prompt takes 1 to {MOST_SAMPLES:,} samples, not {samples:,}")
    if (new_tokens is not None and new_tokens < 1) or seed < 0 or not 0 <= (temperature or 0) < math.inf:
        raise InputError("max_new_tokens must be at least 1, and temperature and seed cannot be negative")
    if (top_k is not None and top_k < 1) or (top_p is not None and not 0 < top_p <= 1):
        raise InputError("top_k must be at least 1, and top_p over 0 and at most 1")


def open_policy(
    run: PolicyRun,
    precision: Precision | None,
    tokenizer: str | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> "Policy":
    """A policy run, a policy that is already loaded, or any causal language model by name or folder.

    `template_options` go over a run's own.
    """
    config = BackboneConfig(
        frozen=1,
        max_length=_PLAIN_MODEL_LENGTH,
        cache_gb=0,
        tokenizer=tokenizer,
        template_options=dict(template_options or {}),
    )
    if not isinstance(run, str | Path):
        return _with_options(run, config.template_options)
    from hetrlhf.models.policy import Policy
    from hetrlhf.runs.folder import load
    from hetrlhf.runtime.devices import chosen_device, working_on

    if is_run(run):
        policy = load(run, precision)
        policy.skip_caches()
        return _with_options(policy, config.template_options)
    with working_on(chosen_device()):
        return Policy(replace(config, name=str(run), trust_remote_code=trusts_remote_code())).place(precision)


def _with_options(policy: "Policy", options: dict[str, Any]) -> "Policy":
    """The same weights, and a copy of all that writes the prompts."""
    if not options:
        return policy
    from hetrlhf.models.policy.text import PolicyText

    policy = copy.copy(policy)
    policy.config = replace(policy.config, template_options=policy.config.template_options | options)
    policy.text = PolicyText(policy.text.tokenizer, policy.config, policy.text.stops)
    return policy


def new_tokens_for(policy: "Policy", asked: int | None) -> int:
    """By default a response gets at most half of what the model can read."""
    return asked or min(_NEW_TOKENS, policy.config.max_length // 2)


def report_cut_prompts(policy: "Policy", count: int) -> None:
    if count:
        limit = policy.config.max_length
        logger.warning(f"{count:,} prompts lost their middle, to fit {limit:,} tokens with a response.")


def chunks[Key](keys: list[Key], samples: int) -> Iterator[list[Key]]:
    """So many prompts at a time that memory does not grow with the table."""
    size = max(_SAMPLES_AT_A_TIME // samples, 1)
    return (keys[start : start + size] for start in range(0, len(keys), size))
