"""What can be checked about a run folder without loading any model library."""

import hashlib
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

import orjson
import xxhash

from hetrlhf.errors import InputError
from hetrlhf.files import write_json
from hetrlhf.models.config import NO_BACKBONE, BackboneConfig
from hetrlhf.models.members import EVERYONE
from hetrlhf.runtime.model_files import ADAPTER_CONFIG, is_reward_checkpoint, model_file

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
MODEL_FOLDER = "model"
MANIFEST = "model.json"
CHECKSUMS = "checksums.json"
BACKBONE_FOLDER = "backbone"
FOLLOWED_RUN = "reward"
ADAPTERS = "adapters.safetensors"
TRUST_VARIABLE = "HETRLHF_TRUST_REMOTE_CODE"
_INERT_SUFFIXES = {".json", ".safetensors", ".txt", ".model", ".codes", ".tiktoken", ".jinja", ""}
_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".jinja")
_POINTERS = ("adapter_config.json", ".bin.index.json")


def is_run(path: str | Path) -> bool:
    return (Path(path) / MODEL_FOLDER / MANIFEST).is_file()


def read_manifest(run: str | Path, expected: Literal["reward", "policy"] | None = "reward") -> dict[str, Any]:
    """A run's `model/model.json`, if it is of the `expected` type; None takes either.

    A reward checkpoint stands for a run of one member, and is marked as a `checkpoint`.
    """
    path = Path(run) / MODEL_FOLDER / MANIFEST
    if not is_run(run):
        if expected != "policy" and is_reward_checkpoint(str(run)):
            members = {"member_kind": "population", "members": [EVERYONE]}
            return {"type": "reward", "checkpoint": True, "annotators": {}, "clusters": None, **members}
        best = Path(run) / "best"
        cause = f"did you mean {best}?" if is_run(best) else f"it has no {MODEL_FOLDER}/{MANIFEST}"
        other = ", and is no sequence classifier" * (expected != "policy" and not is_run(best))
        raise InputError(f"{run}: not a finished run folder: {cause}{other}")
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


def write_manifest(folder: Path, described: dict[str, Any]) -> None:
    """Finish a `model/` folder: every other file must be in it."""
    write_json(folder / CHECKSUMS, {name: _checksum(folder / name) for name in _file_sizes(folder)})
    manifest = {"format_version": FORMAT_VERSION, **described, "files": _file_sizes(folder)}
    write_json(folder / MANIFEST, manifest)


def run_digest(run: str | Path) -> str:
    """Changes with any file of the run's model. For a run that has been loaded, and so checked."""
    folder, manifest = Path(run) / MODEL_FOLDER, read_manifest(run, None)
    listed = manifest.get("files", {})
    names = [MANIFEST, *([CHECKSUMS] if CHECKSUMS in listed else listed)]
    if manifest.get("checkpoint"):
        found = model_file(str(run), "config.json") or model_file(str(run), ADAPTER_CONFIG)
        folder = cast(Path, found).parent
        names = sorted(path.name for path in folder.glob("*") if path.suffix in _MODEL_SUFFIXES)
    return xxhash.xxh3_128_hexdigest("".join(_checksum(folder / name) for name in names).encode())


def checked_backbone(run: str | Path, trust_remote_code: bool = False) -> Path:
    """The run's transformers folder, once no file is a pickle, a pointer elsewhere, lost or changed."""
    folder = Path(run) / MODEL_FOLDER / BACKBONE_FOLDER
    for path in folder.rglob("*"):
        if path.suffix == ".py":
            if trust_remote_code:
                continue
            raise InputError(
                f"{run}: {path.name} has no place in it; to trust its code, set {TRUST_VARIABLE}=1"
            )
        if path.suffix not in _INERT_SUFFIXES or path.name.endswith(_POINTERS):
            raise InputError(f"{run}: the run folder is damaged: {path.name} has no place in it")
    if fault := _damage(folder.parent, read_manifest(run, None).get("files", {})):
        raise InputError(f"{run}: the run folder is damaged: {fault}")
    return folder


def trusts_remote_code() -> bool:
    """Whether the user's environment lets the code in run folders run."""
    return os.environ.get(TRUST_VARIABLE) == "1"


def source_config(config: BackboneConfig, for_reward: bool = False) -> BackboneConfig:
    """A run's name stands for the model that it trained, and brings its template options."""
    if not is_run(name := config.name):
        return config
    manifest = read_manifest(name, None if for_reward else "policy")
    own, trusted = manifest["backbone"], config.trust_remote_code or trusts_remote_code()
    source = checked_backbone(name, trusted)
    if manifest["base_model"] == NO_BACKBONE:
        raise InputError(f"{name}: that run has no backbone to start from")
    if manifest["type"] == "reward":
        logger.warning(f"Only the backbone of {name} is used. To start from its reward, export that.")
        config = replace(config, keep_head=False)
    elif own["lora_rank"]:
        if (count := len(manifest["members"])) > 1:
            raise InputError(
                f"{name}: it has {count} policies; `hetrlhf export --member` gives a folder with one"
            )
        source = source.with_name(ADAPTERS)
    options = own.get("template_options", {}) | config.template_options
    return replace(config, name=str(source), trust_remote_code=trusted, template_options=options)


def require_text_reward(manifest: Mapping[str, Any], run: object) -> None:
    """Refuse a reward that cannot judge a policy's samples."""
    if names := list(manifest.get("features") or ()):
        where = run if isinstance(run, str | Path) else "the reward"
        raise InputError(
            f"{where}: it reads '{names[0]}' from a table, which a sample does not have; fit a reward "
            "without features, with the scoring model as its backbone"
        )


def _damage(folder: Path, listed: Any) -> str | None:
    """transformers would do without a chat template or a tokenizer's settings, and read any weights."""
    if not isinstance(listed, dict):
        return "its list of files cannot be read"
    found = _file_sizes(folder)
    for name, size in listed.items():
        if found.get(name) != size:
            fault = f"has {found[name]:,} bytes, and was saved with {size}" if name in found else "is missing"
            return f"{MODEL_FOLDER}/{name} {fault}"
    if CHECKSUMS not in listed:  # format 1
        return None
    try:
        saved = dict(orjson.loads((folder / CHECKSUMS).read_bytes()))
    except (ValueError, TypeError):
        return f"{MODEL_FOLDER}/{CHECKSUMS} cannot be read"
    for name in listed:
        if name != CHECKSUMS and saved.get(name) != _checksum(folder / name):
            return f"{MODEL_FOLDER}/{name} has changed since it was saved: its checksum is wrong"
    return None


def _file_sizes(folder: Path) -> dict[str, int]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}


def _checksum(path: Path) -> str:
    """XXH3 outruns a disk, and what it reads is then in memory for the loader."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
