"""The hashes by which a run knows what it was trained on. Format 1 kept none."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

_FILE = "trained.safetensors"


def write_trained(keys: np.ndarray | None, folder: Path) -> None:
    if keys is not None:
        save_file({"keys": keys}, folder / _FILE)


def read_trained(folder: Path) -> np.ndarray | None:
    return load_file(folder / _FILE)["keys"] if (folder / _FILE).exists() else None
