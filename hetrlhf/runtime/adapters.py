"""Starting from adapters: they are merged into the model that they were trained on."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from safetensors.torch import load_file

from hetrlhf.runtime.model_files import ADAPTER_CONFIG, model_file, model_settings

Task = Literal["features", "language", "classifier"]

BASE_FOLDER = "base"
"""Where an exported adapter keeps its own base."""
LORA_SCALE = 2
"""Of the adapters that we train: their alpha over their rank."""
_PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Adapter:
    base: str
    task: Task
    """What the base was loaded for, which the names of the weights depend on."""
    merged: Callable[[Any], Any]
    revision: str | None = None
    labels: int | None = None
    """Of the classifier that it brings."""
    replaces: frozenset[str] = frozenset()
    """The weights that it holds whole, which the base may lack."""
    has_tokenizer: bool = False


def adapter_of(name: str, revision: str | None) -> Adapter | None:
    """For a peft folder or repository, or a policy run's file of adapters. None for a whole model."""
    path = Path(name)
    if path.suffix == ".safetensors" and path.is_file():
        return Adapter(str(path.with_name("backbone")), "language", partial(_with_own_adapter, path))
    if not (settings := model_settings(name, ADAPTER_CONFIG, revision)):
        return None
    if any(path.glob("model*.safetensors")) or any(path.glob("pytorch_model*.bin")):
        raise ValueError(
            "it holds a whole model beside a peft adapter; put the one to start from in a folder"
        )
    own = path / BASE_FOLDER
    if not (base := str(own) if own.is_dir() else settings.get("base_model_name_or_path")):
        raise ValueError(f"its {ADAPTER_CONFIG} names no base model")
    file = next(filter(None, (model_file(name, each, revision) for each in _PEFT_WEIGHTS)), None)
    if file is None:
        raise ValueError(f"it has no {_PEFT_WEIGHTS[0]}")
    stored = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    whole = {key.removeprefix("base_model.model."): own for key, own in stored.items() if ".lora_" not in key}
    task = _task(settings)
    heads = [own for key, own in whole.items() if key.startswith(("score.", "classifier."))]
    if task == "classifier" and not heads:
        raise ValueError("its adapter was saved without the classifier's head")
    return Adapter(
        base,
        task,
        partial(_with_peft_adapter, name, revision),
        settings.get("revision"),
        min(map(len, heads)) if task == "classifier" else None,
        frozenset(whole),
        model_file(name, "tokenizer_config.json", revision) is not None,
    )


def _task(settings: dict[str, Any]) -> Task:
    said = settings.get("task_type") or (settings.get("auto_mapping") or {}).get("base_model_class", "")
    if said.endswith(("SEQ_CLS", "ForSequenceClassification")):
        return "classifier"
    generates = ("CAUSAL_LM", "ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    return "language" if said.endswith(generates) else "features"


def _with_peft_adapter(name: str, revision: str | None, model: Any) -> Any:
    import peft

    config = peft.PeftConfig.from_pretrained(name, revision=revision)
    if config.is_prompt_learning:
        raise ValueError("its adapter is a learned prompt, which cannot be merged into weights")
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.PeftModel(model, config)
        loading = adapted.load_adapter(name, "default", revision=revision, torch_device="cpu")
        # peft only warns, and would leave the base as it is.
        if wrong := [*loading.unexpected_keys, *loading.missing_keys]:
            raise ValueError(f"its adapter does not fit {config.base_model_name_or_path}: see {wrong[0]}")
        merged = adapted.merge_and_unload()
    vars(merged).pop("peft_config", None)
    return merged


@torch.no_grad()
def _with_own_adapter(file: Path, model: Any) -> Any:
    weights = load_file(file)
    for name in (name for name in weights if ".lora_A." in name):
        module = model.get_submodule(name.partition(".lora_A.")[0])
        change = LORA_SCALE * weights[name.replace(".lora_A.", ".lora_B.")] @ weights[name]
        module.weight += (change.T if isinstance(module, transformers.Conv1D) else change).to(module.weight)
    return model
