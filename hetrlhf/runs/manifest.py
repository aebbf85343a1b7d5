"""What can be checked about a run folder without loading any model library."""

from pathlib import Path
from typing import Any, Literal

import orjson

from hetrlhf.errors import InputError

FORMAT_VERSION = 1
MODEL_FOLDER = "model"
MANIFEST = "model.json"
BACKBONE_FOLDER = "backbone"
TRUST_VARIABLE = "HETRLHF_TRUST_REMOTE_CODE"
_INERT_SUFFIXES = {".json", ".safetensors", ".txt", ".model", ".codes", ".tiktoken", ".jinja", ""}


def is_run(path: str | Path) -> bool:
    return (Path(path) / MODEL_FOLDER / MANIFEST).is_file()


def read_manifest(run: str | Path, expected: Literal["reward", "policy"] | None = "reward") -> dict[str, Any]:
    """A run's `model/model.json`, if it is of the `expected` type; None takes either."""
    path = Path(run) / MODEL_FOLDER / MANIFEST
    if not is_run(run):
        best = Path(run) / "best"
        cause = f"did you mean {best}?" if is_run(best) else f"it has no {MODEL_FOLDER}/{MANIFEST}"
        raise InputError(f"{run}: not a finished run folder: {cause}")
    try:
        manifest = orjson.loads(path.read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: damaged: {error}") from None
    if newer:
        raise InputError(
            f"{run}: its format is version {manifest['format_version']}, and this hetrlhf reads up to "
            f"{FORMAT_VERSION}; upgrade hetrlhf"
        )
    if manifest.get("type") not in ("reward", "policy"):
        raise InputError(f"{path}: damaged: its type is neither reward nor policy")
    if expected not in (None, manifest["type"]):
        raise InputError(f"{run}: a {expected} run is needed here, and this is a {manifest['type']} run")
    return manifest


def file_sizes(folder: Path) -> dict[str, int]:
    """The manifest's `files`."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}


def checked_backbone(run: str | Path, trust_remote_code: bool = False) -> Path:
    """The run's transformers folder, once no file is a pickle, a pointer to another folder, lost or cut."""
    folder = Path(run) / MODEL_FOLDER / BACKBONE_FOLDER
    for path in folder.rglob("*"):
        if path.suffix == ".py":
            if trust_remote_code:
                continue
            raise InputError(
                f"{run}: {path.name} has no place in it; to trust its code, set {TRUST_VARIABLE}=1"
            )
        if path.suffix not in _INERT_SUFFIXES or path.name.endswith(
            ("adapter_config.json", ".bin.index.json")
        ):
            raise InputError(f"{run}: the run folder is damaged: {path.name} has no place in it")
    # transformers would do without a chat template or a tokenizer's settings, and give other tokens.
    listed, found = read_manifest(run, None).get("files", {}), file_sizes(folder.parent)
    if not isinstance(listed, dict):
        raise InputError(f"{run}: the run folder is damaged: its list of files cannot be read")
    for name, size in listed.items():
        if found.get(name) != size:
            fault = f"has {found[name]:,} bytes, and was saved with {size}" if name in found else "is missing"
            raise InputError(f"{run}: the run folder is damaged: {MODEL_FOLDER}/{name} {fault}")
    return folder


def pretrained_source(name: str, trust_remote_code: bool = False) -> str:
    """What transformers loads for `backbone.name`: a policy run stands for the model that it trained."""
    if not is_run(name):
        return name
    if read_manifest(name, "policy")["backbone"]["lora_rank"]:
        raise InputError(
            f"{name}: its policies are LoRA adapters; merge one with `hetrlhf export`, and name that folder"
        )
    return str(checked_backbone(name, trust_remote_code))
