"""Saving and loading a run's model: JSON and safetensors, and nothing that can run."""

import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from hetrlhf.errors import InputError
from hetrlhf.files import atomic, require_unused
from hetrlhf.models.policy import Policy
from hetrlhf.models.reward import RewardModel
from hetrlhf.models.storable import NotImported
from hetrlhf.runs.manifest import (
    FOLLOWED_RUN,
    MODEL_FOLDER,
    checked_backbone,
    read_manifest,
    trusts_remote_code,
    write_manifest,
)
from hetrlhf.runs.policy import read_policy, write_policy
from hetrlhf.runs.reward import read_checkpoint, read_reward, write_reward
from hetrlhf.runtime.config import Precision
from hetrlhf.runtime.devices import chosen_device, working_on


def save(model: RewardModel | Policy, run: str | Path) -> None:
    """Write `run/model/`, whole or not at all. It holds the backbone too, so it needs nothing else."""
    require_unused(Path(run) / MODEL_FOLDER)
    write: Any = write_policy if isinstance(model, Policy) else write_reward
    try:
        with atomic(Path(run) / MODEL_FOLDER) as folder:
            if isinstance(followed := getattr(model, "reward", None), Path):
                shutil.copytree(followed / MODEL_FOLDER, folder / FOLLOWED_RUN / MODEL_FOLDER)
            elif followed is not None:
                save(followed, folder / FOLLOWED_RUN)
            write_manifest(folder, write(model, folder))
    except Exception as error:  # safetensors and tokenizers report a full disk in their own ways
        if isinstance(error, OSError) or "os error" in str(error):
            raise InputError(f"cannot write the model into {run}: {error}") from None
        raise


def load(
    run: str | Path,
    precision: Precision | None = "auto",
    device: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """A run folder's `RewardModel` or `Policy`, on `device` (a GPU if there is one); heads stay on the CPU.

    A sequence classifier, by hub name or folder, opens as a reward of one member.

    In `fp32` a text's score does not depend on what it is scored with; `bf16` is faster and less exact;
    `auto` takes it on a GPU, and None wherever it is faster. A backbone with code of its own loads only with
    `trust_remote_code`, or with HETRLHF_TRUST_REMOTE_CODE=1 in the environment.
    """
    manifest = read_manifest(run, expected=None)
    trusted = trust_remote_code or trusts_remote_code()
    if manifest.get("checkpoint"):
        checkpoint = read_checkpoint(str(run), trusted)
        checkpoint.backbone.place(precision, device)
        return checkpoint.eval()
    checked_backbone(run, trusted)
    read = read_policy if manifest["type"] == "policy" else read_reward
    try:
        with working_on(chosen_device(device)):
            model = read(manifest, Path(run) / MODEL_FOLDER, trusted)
    except NotImported as error:
        raise NotImported(f"{run}: {error}") from None
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{run}: the run folder is damaged: {' '.join(str(error).split()):.300}") from None
    # Frozen first, a policy's matrices are rounded once, and not again for every token.
    (model.requires_grad_(False) if isinstance(model, Policy) else model.backbone).place(precision, device)
    return model.requires_grad_(False).eval()
