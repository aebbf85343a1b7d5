"""A policy's part of the run folder."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from hetrlhf.models.config import BackboneConfig
from hetrlhf.models.policy import Policy
from hetrlhf.models.policy.steerable import SteerablePolicy
from hetrlhf.models.policy.steering import Steering
from hetrlhf.runs.manifest import ADAPTERS, BACKBONE_FOLDER, FOLLOWED_RUN
from hetrlhf.runs.trained import read_trained, write_trained
from hetrlhf.runtime.config import TEMPLATE_SETTINGS

_BACKBONE_SETTINGS = ("frozen", "lora_rank", "max_length", *TEMPLATE_SETTINGS)
_STEERING = "steering.safetensors"
_SETTINGS = ("members", "annotators", "temperature")


def write_policy(policy: Policy, folder: Path) -> dict[str, Any]:
    """Write the weights, and return the manifest's entries."""
    policy.save(folder / BACKBONE_FOLDER)
    weights = {name: weight.detach().cpu().contiguous() for name, weight in policy.own_weights().items()}
    save_file(weights, _own_file(policy, folder))
    write_trained(policy.trained, folder)
    steered = {}
    if isinstance(policy, SteerablePolicy):
        tensors = {name: own.contiguous().clone() for name, own in vars(policy.steering).items()}
        save_file(tensors, folder / _STEERING)
        steered["steering"] = {"from_reference": policy.from_reference}
    return {
        "type": "policy",
        "beta": policy.beta,
        **steered,
        "base_model": policy.config.name,
        "base_revision": policy.revision,
        "backbone": {name: getattr(policy.config, name) for name in _BACKBONE_SETTINGS},
    } | {name: getattr(policy, name) for name in _SETTINGS}


@torch.no_grad()
def read_policy(manifest: dict[str, Any], folder: Path, trusted: bool) -> Policy:
    settings = {name: (TEMPLATE_SETTINGS | manifest["backbone"])[name] for name in _BACKBONE_SETTINGS}
    config = BackboneConfig(str(folder / BACKBONE_FOLDER), trust_remote_code=trusted, **settings)
    if "steering" in manifest:
        policy: Policy = _steerable(config, manifest, folder)
    else:
        policy = Policy(config, **{name: manifest[name] for name in _SETTINGS})
    policy.beta = manifest.get("beta", 1.0)
    policy.config.name, policy.revision = manifest["base_model"], manifest.get("base_revision")
    policy.trained = read_trained(folder)
    stored, wanted = load_file(_own_file(policy, folder)), policy.own_weights()
    if {name: w.shape for name, w in stored.items()} != {name: w.shape for name, w in wanted.items()}:
        raise ValueError(f"{_own_file(policy, folder).name} does not hold this model's weights")
    for name, weight in wanted.items():
        weight.copy_(stored[name])
    return policy


def _steerable(config: BackboneConfig, manifest: dict[str, Any], folder: Path) -> SteerablePolicy:
    policy = SteerablePolicy(config, manifest["temperature"]).stored_with(folder.resolve() / FOLLOWED_RUN)
    policy.members, policy.annotators = manifest["members"], manifest["annotators"]
    policy.steering = Steering(**load_file(folder / _STEERING))
    policy.from_reference = manifest["steering"]["from_reference"]
    return policy


def _own_file(policy: Policy, folder: Path) -> Path:
    return folder / (ADAPTERS if policy.config.lora_rank else "reference.safetensors")
