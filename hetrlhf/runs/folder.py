"""Saving and loading a run's model: JSON and safetensors, and nothing that can run."""

from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from hetrlhf.errors import InputError
from hetrlhf.files import atomic, require_unused, write_json
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.config import Precision
from hetrlhf.models.evidence import Curvature
from hetrlhf.models.reward import RewardModel
from hetrlhf.runs.heads import build_head
from hetrlhf.runs.manifest import FORMAT_VERSION, MANIFEST, MODEL_FOLDER, read_manifest

_HEAD = "head.safetensors"
_CURVATURE = "curvature.safetensors"
_BACKBONE = "backbone"
_INERT_SUFFIXES = {".json", ".safetensors", ".txt", ".model", ".jinja", ""}
_MEMBERSHIP = ("member_kind", "members", "annotators", "clusters")
# Settings that shape the scores. The others are about the machine, so the folder has no say in them.
_BACKBONE_SETTINGS = ("frozen", "max_length", "pooling", "read_prompt")


def save(model: RewardModel, run: str | Path) -> None:
    """Write `run/model/`, whole or not at all. It holds the backbone too, so it needs nothing else."""
    require_unused(Path(run) / MODEL_FOLDER)
    backbone = asdict(model.backbone.config)
    manifest = {
        "format_version": FORMAT_VERSION,
        "type": "reward",
        "base_model": backbone["name"],
        "backbone": {name: backbone[name] for name in _BACKBONE_SETTINGS},
        "head": {"kind": model.head.kind, "settings": model.head.settings()},
    } | {name: getattr(model, name) for name in _MEMBERSHIP}
    tensors = {
        name: tensor.detach().cpu().contiguous().clone()
        for name, tensor in model.state_dict().items()
        if not name.startswith("backbone.")
    }
    with atomic(Path(run) / MODEL_FOLDER) as folder:
        model.backbone.save(folder / _BACKBONE)
        save_file(tensors, folder / _HEAD)
        if model.curvature is not None:
            save_file(vars(model.curvature), folder / _CURVATURE)
        write_json(folder / MANIFEST, manifest)


def load(run: str | Path, precision: Precision = "fp32", device: str | None = None) -> RewardModel:
    """Open a run folder. The backbone goes to `device` (a GPU if there is one); the head stays on the CPU.

    In `fp32` a text's score does not depend on what it is scored with; `bf16` is faster and less exact.
    """
    manifest = read_manifest(run)
    folder = Path(run) / MODEL_FOLDER
    try:
        _require_inert(folder / _BACKBONE)
        head = build_head(**manifest["head"])
        tensors = load_file(folder / _HEAD)
        settings = {name: manifest["backbone"][name] for name in _BACKBONE_SETTINGS}
        backbone = Backbone(BackboneConfig(str(folder / _BACKBONE), **settings))
        backbone.config.name = manifest["base_model"]
        model = RewardModel(backbone, head, **{name: manifest[name] for name in _MEMBERSHIP})
        model.load_state_dict(backbone.state_dict(prefix="backbone.") | tensors)
        if (folder / _CURVATURE).exists():
            model.curvature = Curvature(**load_file(folder / _CURVATURE))
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{run}: the run folder is damaged: {' '.join(str(error).split()):.300}") from None
    backbone.place(precision, device)
    return model.requires_grad_(False).eval()


def _require_inert(folder: Path) -> None:
    """transformers would unpickle a weights file, and follow an adapter's config to another folder."""
    for path in folder.rglob("*"):
        if path.suffix not in _INERT_SUFFIXES or path.name.endswith(
            ("adapter_config.json", ".bin.index.json")
        ):
            raise ValueError(f"{path.name} has no place in it")
