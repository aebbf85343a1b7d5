"""A reward model's part of the run folder."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.config import Format1Backbone
from hetrlhf.models.evidence import Curvature
from hetrlhf.models.reward import RewardModel
from hetrlhf.runs import format_1
from hetrlhf.runs.heads import build_head
from hetrlhf.runs.manifest import BACKBONE_FOLDER
from hetrlhf.runs.trained import read_trained, write_trained

_HEAD = "head.safetensors"
_CURVATURE = "curvature.safetensors"
_MEMBERSHIP = ("member_kind", "members", "annotators", "clusters")
# Settings that shape the scores. The others are about the machine, so the folder has no say in them.
_BACKBONE_SETTINGS = ("frozen", "max_length", "pooling", "read_prompt", "prefix", "as_format_1")


def write_reward(model: RewardModel, folder: Path) -> dict[str, Any]:
    """Write the weights, and return the manifest's entries."""
    tensors = {name: each.detach().cpu().contiguous().clone() for name, each in _own_tensors(model).items()}
    model.backbone.save(folder / BACKBONE_FOLDER)
    save_file(tensors, folder / _HEAD)
    if model.curvature is not None:
        save_file(vars(model.curvature), folder / _CURVATURE)
    write_trained(model.trained, folder)
    return {
        "type": "reward",
        "base_model": model.backbone.config.name,
        "base_revision": model.backbone.revision,
        "backbone": {name: getattr(model.backbone.config, name) for name in _BACKBONE_SETTINGS},
        "head": {"kind": model.head.kind, "settings": model.head.settings()},
    } | {name: getattr(model, name) for name in _MEMBERSHIP}


def read_reward(manifest: dict[str, Any], folder: Path, trusted: bool) -> RewardModel:
    tensors = load_file(folder / _HEAD)
    if manifest["format_version"] == 1:
        manifest, tensors = format_1.migrated(manifest, tensors)
    head = build_head(**manifest["head"])
    settings = {name: manifest["backbone"][name] for name in _BACKBONE_SETTINGS}
    config = Format1Backbone if settings.pop("as_format_1") else BackboneConfig
    backbone = Backbone(config(str(folder / BACKBONE_FOLDER), trust_remote_code=trusted, **settings))
    backbone.config.name, backbone.revision = manifest["base_model"], manifest.get("base_revision")
    model = RewardModel(backbone, head, **{name: manifest[name] for name in _MEMBERSHIP})
    if missing := sorted(tensors.keys() ^ _own_tensors(model).keys()):
        raise ValueError(f"{_HEAD} does not hold this head's weights: see {missing[0]}")
    model.load_state_dict(tensors, strict=False)
    model.trained = read_trained(folder)
    if (folder / _CURVATURE).exists():
        model.curvature = Curvature(**load_file(folder / _CURVATURE))
    return model


def _own_tensors(model: RewardModel) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("backbone.")}
