"""A run's `model/model.json`, which can be checked without loading any model library."""

from pathlib import Path
from typing import Any

import orjson

from hetrlhf.errors import InputError

FORMAT_VERSION = 1
MODEL_FOLDER = "model"
MANIFEST = "model.json"


def read_manifest(run: str | Path) -> dict[str, Any]:
    path = Path(run) / MODEL_FOLDER / MANIFEST
    if not path.is_file():
        raise InputError(f"{run}: not a finished run folder: it has no {MODEL_FOLDER}/{MANIFEST}")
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
    return manifest
