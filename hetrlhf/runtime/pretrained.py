"""Loading a transformers model, choosing what trains, and saving it as a stock folder."""

import copy
import logging
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch import nn

from hetrlhf.errors import InputError
from hetrlhf.runtime import private
from hetrlhf.runtime.adapters import LORA_SCALE, Adapter, Task, adapter_of
from hetrlhf.runtime.devices import loading_gpu
from hetrlhf.runtime.mapped import unmapped_weights
from hetrlhf.runtime.model_files import ADAPTER_CONFIG, classifies

logger = logging.getLogger(__name__)

_ADAPTER = "member"
_LOADERS = {
    "features": "AutoModel",
    "language": "AutoModelForCausalLM",
    "classifier": "AutoModelForSequenceClassification",
}
_TRAINED_HEAD = re.compile(r"(score|classifier|regression_layer|(v|value|reward)_head)\.")


def load_pretrained(
    name: str,
    language_head: bool = False,
    trusted: bool = False,
    revision: str | None = None,
    tokenizer_name: str | None = None,
    keep_classifier: bool = False,
) -> tuple[Any, Any]:
    """The model in float32 with dropout off, and its tokenizer. Unless `trusted`, no code comes with them.

    Adapters are merged in, and of a multimodal model the text model is taken. With `keep_classifier`, a
    sequence classifier comes whole.
    """
    try:
        with _quiet(), torch.random.fork_rng([]):
            adapter = adapter_of(name, revision)
            base = (adapter.base, adapter.revision) if adapter else (name, revision)
            model = _load_model(*base, trusted, language_head, keep_classifier, adapter)
            source, at = (name, revision) if adapter and adapter.has_tokenizer else base
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                tokenizer_name or source, trust_remote_code=trusted, revision=None if tokenizer_name else at
            )
            # Given no files, transformers makes a tokenizer that knows no word.
            if tokenizer.vocab_size <= len(tokenizer.all_special_ids) + 1:
                raise ValueError(
                    "its tokenizer's files are missing; backbone.tokenizer can name another model's"
                )
    except Exception as error:  # the hub, safetensors and tokenizers each raise their own kinds
        cause = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            cause = (
                "it needs code of its own; if you trust that, pass --model.backbone.trust_remote_code true "
                "(to generate, set HETRLHF_TRUST_REMOTE_CODE=1)"
            )
        raise InputError(f"backbone {name}: cannot be loaded: {cause}") from None
    model.name_or_path = model.base_model.name_or_path = name
    if language_head:
        # A checkpoint that holds two different matrices is left untied, whatever its config says.
        tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        model.config.tie_word_embeddings = tied
        # Only the stop tokens are used, and transformers may refuse to save the other settings.
        stops = model.generation_config.eos_token_id
        model.generation_config = transformers.GenerationConfig(eos_token_id=stops)
    return model, tokenizer


def hub_commit(name: str, revision: str | None) -> str | None:
    """The commit that a hub name, just loaded, stands for; None for a folder."""
    for file in () if Path(name).exists() else ("config.json", ADAPTER_CONFIG):
        if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(cached).parent.name
    return None


def longest_input(model: Any, tokenizer: Any) -> int:
    # RoBERTa and its kin count positions from just past the padding token's id.
    unused = getattr(getattr(model, "embeddings", None), "padding_idx", None)
    positions = getattr(model.config, "max_position_embeddings", math.inf)
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # one longer text changes the frequencies of its whole pass
        positions = rope["original_max_position_embeddings"]
    return int(min(positions - (0 if unused is None else unused + 1), tokenizer.model_max_length))


def freeze(model: Any, layers: list[nn.Module], share: float, lora_rank: int, adapters: int = 1) -> int:
    """Freeze the embeddings and the lowest `share` of the layers; return how many layers that is."""
    if not layers and 0 < share < 1:
        raise InputError(f"{model.config.model_type} has no stack of layers to freeze; set frozen to 0 or 1")
    depth = math.floor(share * len(layers) + 1e-9)
    model.requires_grad_(share < 1)
    if 0 < share < 1:
        for parameter in set(model.parameters()) - _used_only_by(model, layers[depth:]):
            parameter.requires_grad_(False)
    if getattr(model, "pooler", None) is not None:
        model.pooler.requires_grad_(False)
    if lora_rank and share < 1:
        _add_lora(model, layers[depth:], lora_rank, adapters)
    return depth


def is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def is_matmul(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | transformers.Conv1D)


def is_experts(module: nn.Module) -> bool:
    """A mixture's matrices, stacked, which transformers multiplies by in the dtype that they have."""
    return type(module).__name__.endswith("Experts")


def ties_embeddings(model: Any) -> bool:
    return bool(getattr(model.config, "tie_word_embeddings", False))


def adapter_name(index: int) -> str:
    return f"{_ADAPTER}{index}"


def select_adapter(model: nn.Module, index: int | None) -> None:
    """Run with one LoRA adapter, or none."""
    for layer in _adapted(model):
        private.activate_adapters(layer, [] if index is None else [adapter_name(index)])


def active_adapter(model: nn.Module) -> int | None:
    """The LoRA adapter in use, if there is one."""
    names: Any = next((layer.active_adapters for layer in _adapted(model)), [])
    return int(names[0].removeprefix(_ADAPTER)) if names else None


def adapts(model: nn.Module) -> bool:
    """False for a model that has LoRA adapters and is running with none."""
    return next((bool(layer.active_adapters) for layer in _adapted(model)), True)


def _adapted(model: nn.Module) -> Iterator[nn.Module]:
    return (module for module in model.modules() if hasattr(module, "lora_A"))


@contextmanager
def using_adapter(model: nn.Module, index: int | None) -> Iterator[None]:
    before = active_adapter(model)
    select_adapter(model, index)
    try:
        yield
    finally:
        select_adapter(model, before)


def save_pretrained(model: Any, tokenizer: Any, folder: Path, adapter: int | None = 0) -> None:
    """Write a folder that plain transformers loads, with this LoRA adapter merged in, if there are any."""
    weights = {
        name.replace(".base_layer.", "."): tensor
        for name, tensor in model.state_dict().items()
        if ".lora_" not in name
    }
    for name, module in model.named_modules():
        if module is model.get_output_embeddings() and ties_embeddings(model):
            del weights[f"{name}.weight"]
        elif adapter is not None and hasattr(module, "get_delta_weight"):
            change = module.get_delta_weight(adapter_name(adapter)).detach().cpu()
            weights[f"{name}.weight"] = (weights[f"{name}.weight"].cpu().float() + change).contiguous()
    with _quiet():
        model.save_pretrained(folder, state_dict=weights)
    tokenizer.save_pretrained(folder)


def _load_model(
    name: str, revision: str | None, trusted: bool, language_head: bool, keep: bool, adapter: Adapter | None
) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trusted, revision=revision)
    _require_supported(config)
    multimodal = config.get_text_config() is not config
    for each in (config, config.get_text_config()):
        _make_repeatable(each)
    classifier = classifies(config.architectures) or bool(adapter and adapter.task == "classifier")
    wanted: Task = "language" if language_head else "classifier" if keep and classifier else "features"
    task = adapter.task if adapter and adapter.task != "features" else wanted
    if language_head and task == "classifier":
        raise ValueError("its adapter makes a classifier, and a policy needs a language model")
    if adapter and adapter.labels:
        config.num_labels = adapter.labels
    loader = getattr(transformers, _LOADERS[task])
    if multimodal and task == "language":
        loader = transformers.AutoModelForImageTextToText
    # Merging writes to the weights, so they cannot stay in their file.
    with unmapped_weights() if adapter else nullcontext():
        model, loading = loader.from_pretrained(
            name,
            config=config,
            revision=revision,
            dtype=torch.float32,
            device_map=loading_gpu(
                lambda: loader.from_config(copy.deepcopy(config), trust_remote_code=trusted)
            ),
            trust_remote_code=trusted,
            output_loading_info=True,
            use_kernels=False,  # or a GPU would download code, and swap it in after the start-up check
        )
    missing = set(loading["missing_keys"]) - (adapter.replaces if adapter else set())
    unread = {key for key in missing if "pooler" in key.split(".")[:2] and wanted != "classifier"}
    if missing := missing - unread:
        remedy = "; set backbone.keep_head to false to do without its head" * (wanted == "classifier")
        raise ValueError(f"{len(missing)} weights are missing, such as {min(missing)}{remedy}")
    for key in unread:  # random ones would rename the cache at each load
        nn.init.zeros_(model.get_parameter(key))
    if keep and (heads := sorted(filter(_TRAINED_HEAD.match, loading["unexpected_keys"]))):
        logger.warning(f"The trained head of {name} ({heads[0]}) is not used: it is no stock classifier's.")
    if adapter:
        merged = adapter.merged(model if task == adapter.task else model.base_model)
        model = merged if task == adapter.task else model
    if multimodal:
        model = _text_model(model, wanted)
    return (model.base_model if wanted == "features" else model).eval()


def _text_model(whole: Any, task: Task) -> Any:
    """A multimodal model's language model, under the head that the whole had."""
    text = whole.get_decoder()
    if text.config is not whole.config.get_text_config():
        raise ValueError("it reads more than text, and has no language model to take out")
    if task == "features":
        return text
    if task == "classifier":
        text.config.num_labels = whole.config.num_labels
    with torch.device("meta"):
        model = getattr(transformers, _LOADERS[task]).from_config(copy.deepcopy(text.config))
    for name, _ in list(model.named_children()):
        setattr(model, name, text if name == model.base_model_prefix else getattr(whole, name))
    model.config = text.config
    if task == "language":
        model.generation_config = whole.generation_config
    return model


def _require_supported(config: Any) -> None:
    if config.is_encoder_decoder:
        raise ValueError("encoder-decoder models are not supported; use a causal model or an encoder")
    # transformers reads the weights of a method that it does not know as plain numbers.
    if getattr(config, "quantization_config", None):
        raise ValueError("it is quantised; name the model that it was made from")


def _make_repeatable(config: Any) -> None:
    """Noise in training would make the cached, the packed and the scored pass three different models."""
    # PhiMoE's router uses its jitter as a threshold, outside training too.
    noises = ("drop",) if config.model_type == "phimoe" else ("drop", "jitter")
    for setting, value in config.to_dict().items():
        if any(noise in setting for noise in noises) and isinstance(value, float):
            setattr(config, setting, 0.0)
    config.use_cache = False
    # SDPA, where it is allowed, ignores a soft cap.
    private.use_own_kernels(config, "eager" if getattr(config, "attn_logit_softcapping", None) else None)


@torch.no_grad()
def _used_only_by(model: Any, top: list[nn.Module]) -> set[nn.Parameter]:
    """The weights of the `top` layers and of what runs after them.

    It takes a pass to tell: MPNet and DeBERTa list position weights last, and use them in every layer.
    """
    called: list[nn.Module] = []
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: called.append(module)))
        model(input_ids=torch.tensor([[5, 6]], device=model.device))
    first = called.index(top[0])
    below, above = (
        {weight for module in part for weight in module.parameters(recurse=False)}
        for part in (called[:first], called[first:])
    )
    return above.union(*(layer.parameters() for layer in top)) - below


def _add_lora(model: Any, layers: list[nn.Module], rank: int, adapters: int) -> None:
    import peft

    inside = {module for layer in layers for module in layer.modules() if is_matmul(module)}
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=LORA_SCALE * rank,
        target_modules=[name for name, module in model.named_modules() if module in inside],
        fan_in_fan_out=any(isinstance(module, transformers.Conv1D) for module in inside),
    )
    with (
        warnings.catch_warnings(),
        torch.random.fork_rng([]),
    ):  # loading a run draws none of its user's numbers
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        try:
            for index in range(adapters):
                peft.inject_adapter_in_model(config, model, adapter_name(index))
        except ValueError as error:
            raise InputError(f"peft cannot put LoRA adapters in this model: {error}") from None
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".lora_" in name)
    select_adapter(model, 0)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the report that the language-model head went unused: it is meant to be."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
