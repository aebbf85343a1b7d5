"""How a pretrained model is loaded and run. Reading these settings loads no model library."""

from dataclasses import dataclass, field
from typing import Any, Literal

from hetrlhf.errors import InputError

Precision = Literal["auto", "fp32", "bf16"]
"""auto is bf16 on a GPU that has it, and fp32 on a CPU."""
Pooling = Literal["first", "last", "max", "mean"]
TEMPLATE_SETTINGS: dict[str, Any] = {"template_options": {}, "template_replies": False}
"""Those that a run keeps, each with its value in a run that was saved without it."""
_NOT_TEMPLATE_OPTIONS = {
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversation", "messages"),
    *("tokenize", "tools"),
}


@dataclass
class RuntimeConfig:
    """
    Args:
        name: a hub name, a folder or a run: a causal language model, an encoder, a reward checkpoint or a
            peft adapter. For a reward, none loads no model.
        frozen: the share of layers frozen, from the bottom; 1 is the paper's linear representation.
        lora_rank: train LoRA adapters of this rank in the unfrozen layers; 0 trains the layers themselves.
        max_length: the most tokens of a prompt and one response; the model's own limit also holds.
        pack: encode each shared prefix once: a prompt, a system prompt, a conversation's earlier turns.
        pass_tokens: the tokens in one forward pass; by default 1,024 on a CPU and 4,096 on a GPU.
        held_tokens: a prompt group keeps activations for this many tokens, and recomputes those beyond.
        activation_checkpointing: a trained layer keeps only its input, and runs again in the backward pass.
        cache_gb: the disk budget for frozen layers' output; 0 turns the cache off.
        trust_remote_code: run the Python code that comes with this model.
        tokenizer: a hub name or a folder to take the tokenizer from, for a model that comes without one.
        revision: the branch, tag or commit of a hub model; by default its latest.
        template_options: variables for the chat template, such as {enable_thinking: false}.
        template_replies: a reply is written as the chat template writes a finished turn; false puts plain
            replies straight after the generation prompt.
    """

    name: str = "HuggingFaceTB/SmolLM2-135M"
    frozen: float = 0.7
    lora_rank: int = 0
    max_length: int = 1024
    pack: bool = True
    pass_tokens: int | None = None
    held_tokens: int = 8192
    activation_checkpointing: bool = False
    cache_gb: float = 20.0
    trust_remote_code: bool = False
    tokenizer: str | None = None
    revision: str | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    template_replies: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.frozen <= 1:
            raise InputError(f"backbone.frozen is a share of the layers, from 0 to 1, not {self.frozen}")
        if taken := sorted(self.template_options.keys() & _NOT_TEMPLATE_OPTIONS):
            raise InputError(f"backbone.template_options cannot set '{taken[0]}', which the data decides")
        if odd := [name for name in self.template_options if not str(name).isidentifier()]:
            raise InputError(f"backbone.template_options: {odd[0]!r} cannot be a variable of a template")
        least = {"lora_rank": 0, "max_length": 4, "pass_tokens": 0, "held_tokens": 0, "cache_gb": 0}
        for setting, limit in least.items():
            if (getattr(self, setting) or 0) < limit:
                raise InputError(f"backbone.{setting} must be at least {limit}, not {getattr(self, setting)}")
