"""What a model's small files say about it. Reading them loads no model library."""

from pathlib import Path
from typing import Any

import orjson

ADAPTER_CONFIG = "adapter_config.json"


def model_file(name: str, file: str, revision: str | None = None) -> Path | None:
    """A file of a model's folder, or of its repository on the hub, if it has one."""
    if Path(name).exists():
        return path if (path := Path(name) / file).is_file() else None
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except Exception:  # no such name, no such file and no network are each a kind of their own
        return None


def model_settings(name: str, file: str, revision: str | None = None) -> Any:
    """A JSON file's values, or an empty dictionary."""
    path = model_file(name, file, revision)
    try:
        return orjson.loads(path.read_bytes()) if path else {}
    except ValueError:
        return {}


def classifies(architectures: Any) -> bool:
    """Whether a config's `architectures` are those of a sequence classifier."""
    return any(str(name).endswith("ForSequenceClassification") for name in architectures or ())


def is_reward_checkpoint(name: str) -> bool:
    """Whether a folder or a hub name holds a sequence classifier, or a peft adapter that makes one."""
    path = Path(name)
    # A mistyped run folder is not looked for on the hub.
    if not path.is_dir() and (len(path.parts) != 2 or path.parent.exists()):
        return False
    config = model_settings(name, "config.json")
    if isinstance(config, dict) and classifies(config.get("architectures")):
        return True
    adapter = model_settings(name, ADAPTER_CONFIG)
    return isinstance(adapter, dict) and adapter.get("task_type") == "SEQ_CLS"
