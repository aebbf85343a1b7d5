"""Loading a transformers model, choosing what trains, and saving it as a stock folder."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from hetrlhf.errors import InputError


def load_pretrained(name: str) -> tuple[Any, Any]:
    """The base model in float32 with dropout off, and its tokenizer. No code comes with either."""
    try:
        with _quiet():
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            if config.is_encoder_decoder:
                raise ValueError("encoder-decoder models are not supported; use a causal model or an encoder")
            # Dropout would make the cached, the packed and the scored pass three different models.
            for setting, value in config.to_dict().items():
                if "drop" in setting and isinstance(value, float):
                    setattr(config, setting, 0.0)
            config.use_cache = False
            config._attn_implementation = None  # a config may name a kernel to download
            model, loading = transformers.AutoModel.from_pretrained(
                name, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub, safetensors and tokenizers each raise their own kinds
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"backbone {name}: cannot be loaded: {cause}") from None
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler")):
        raise InputError(f"backbone {name}: {len(missing)} weights are missing, such as {missing[0]}")
    return model, tokenizer


def longest_input(model: Any, tokenizer: Any) -> int:
    return int(min(getattr(model.config, "max_position_embeddings", math.inf), tokenizer.model_max_length))


def freeze(model: Any, layers: list[nn.Module], share: float, lora_rank: int) -> int:
    """Freeze the embeddings and the lowest `share` of the layers; return how many layers that is."""
    if not layers and 0 < share < 1:
        raise InputError(f"{model.config.model_type} has no stack of layers to freeze; set frozen to 0 or 1")
    depth = math.floor(share * len(layers) + 1e-9)
    model.requires_grad_(share < 1)
    if 0 < share < 1:
        lowest_trained = next(layers[depth].parameters())
        for parameter in model.parameters():
            if parameter is lowest_trained:
                break
            parameter.requires_grad_(False)
    if getattr(model, "pooler", None) is not None:
        model.pooler.requires_grad_(False)
    if lora_rank and share < 1:
        _add_lora(model, layers[depth:], lora_rank)
    return depth


def is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def is_matmul(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | transformers.Conv1D)


def save_pretrained(model: Any, tokenizer: Any, folder: Path) -> None:
    """Write a folder that plain transformers loads, with any LoRA adapters merged in."""
    weights = {
        name.replace(".base_layer.", "."): tensor
        for name, tensor in model.state_dict().items()
        if ".lora_" not in name
    }
    for name, module in model.named_modules():
        if hasattr(module, "get_delta_weight"):
            merged = weights[f"{name}.weight"].float() + module.get_delta_weight("default").detach()
            weights[f"{name}.weight"] = merged.contiguous()
    with _quiet():
        model.save_pretrained(folder, state_dict=weights)
    tokenizer.save_pretrained(folder)


def _add_lora(model: Any, layers: list[nn.Module], rank: int) -> None:
    import peft

    inside = {module for layer in layers for module in layer.modules() if is_matmul(module)}
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=[name for name, module in model.named_modules() if module in inside],
        fan_in_fan_out=any(isinstance(module, transformers.Conv1D) for module in inside),
    )
    peft.inject_adapter_in_model(config, model)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the report that the language-model head went unused: it is meant to be."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
