"""The backbone's settings, apart from the backbone so that reading them loads no model library."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from hetrlhf.errors import InputError

Precision = Literal["fp32", "bf16"]
Pooling = Literal["first", "last", "max", "mean"]


@dataclass
class BackboneConfig:
    """The pretrained model that turns text into features.

    Args:
        name: a hub name or a folder: any causal language model, or an encoder.
        frozen: the share of layers frozen, from the bottom; 1 is the paper's linear representation.
        lora_rank: train LoRA adapters of this rank in the unfrozen layers; 0 trains the layers themselves.
        max_length: the most tokens of a prompt and one response; the model's own limit also holds.
        pooling: over the response's tokens. By default a sentence-transformers model's own; last if a causal
            model trains; and otherwise mean.
        read_prompt: true reads the response after its prompt, and false alone. apart, the default on a fully
            frozen encoder other than a classifier, embeds each alone, and a long response in pieces.
        prefix: text put before each input; by default a sentence-transformers model's own.
        pack: encode each prompt once for all of its responses.
        pass_tokens: the tokens in one forward pass; by default 1,024 on a CPU and 4,096 on a GPU.
        held_tokens: a prompt group keeps activations for this many tokens, and recomputes those beyond.
        activation_checkpointing: a trained layer keeps only its input, and runs again in the backward pass.
        cache_gb: the disk budget for frozen layers' output; 0 turns the cache off.
        trust_remote_code: run the Python code that comes with this model.
        tokenizer: a hub name or a folder to take the tokenizer from, for a model that comes without one.
        revision: the branch, tag or commit of a hub model; by default its latest.
    """

    as_format_1: ClassVar[bool] = False

    name: str = "HuggingFaceTB/SmolLM2-135M"
    frozen: float = 0.7
    lora_rank: int = 0
    max_length: int = 1024
    pooling: Pooling | None = None
    read_prompt: bool | Literal["apart"] | None = None
    prefix: str | None = None
    pack: bool = True
    pass_tokens: int | None = None
    held_tokens: int = 8192
    activation_checkpointing: bool = False
    cache_gb: float = 20.0
    trust_remote_code: bool = False
    tokenizer: str | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.frozen <= 1:
            raise InputError(f"backbone.frozen is a share of the layers, from 0 to 1, not {self.frozen}")
        if self.read_prompt == "apart" and self.frozen < 1:
            raise InputError("backbone.read_prompt can be apart only if backbone.frozen is 1")
        least = {"lora_rank": 0, "max_length": 4, "pass_tokens": 0, "held_tokens": 0, "cache_gb": 0}
        for setting, limit in least.items():
            if (getattr(self, setting) or 0) < limit:
                raise InputError(f"backbone.{setting} must be at least {limit}, not {getattr(self, setting)}")


class Format1Backbone(BackboneConfig):
    """Reads text as the runs of format 1 did: with no segment ids, and no sentence-transformers settings."""

    as_format_1 = True
