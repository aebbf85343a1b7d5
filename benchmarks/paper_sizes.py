"""What conf/paper/ needs of one A100 and of the disk: python benchmarks/paper_sizes.py

Each config is parsed, and its model is built, frozen and run on tensors that have shapes and no values.
"""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch._subclasses import FakeTensorMode

from hetrlhf.api.configuration import Configured
from hetrlhf.cli.tables import table
from hetrlhf.experiments.plan import Stage, read_plan
from hetrlhf.modules import PPO, SFT, AxesReward, RewardModule
from hetrlhf.runtime import pretrained
from hetrlhf.runtime.passes import Passes

LLAMA = {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8}
SHAPES = {  # the rest of each shape is its class's default
    "CarperAI/openai_summarize_tldr_sft": transformers.GPTJConfig(),
    "meta-llama/Meta-Llama-3-8B": transformers.LlamaConfig(**LLAMA),
}
PASS_TOKENS = 4096  # the default on a GPU
# Appendix J's counts of records, times the mean tokens of a post and of a summary in OpenAI's batches 13
# and 18. It is a bound, since a post that several records share is cached once.
POST, SUMMARY = 340, 34
COMPARISONS, RATINGS = 26_865 + 6_190, 8_585


def stages() -> Iterator[tuple[str, str | None, Stage]]:
    """A label, the backbone's name if the plan gives it, and the stage."""
    first: Any = read_plan("conf/paper/experiment1.yaml", {})
    for label, start in first.backbones.items():
        if start.sft:
            yield f"{label}, SFT", start.name, start.sft
        for variant, stage in first.variants.items():
            yield f"{label}, {variant}", start.name, first.reward.under(stage)
    second: Any = read_plan("conf/paper/experiment2.yaml", {})
    yield "Experiment 2, axes", second.backbone.name, second.reward
    yield "Experiment 2, PPO", second.backbone.name, second.ppo
    for name in ("dpo", "pop_dpo", "cluster_dpo"):
        yield f"{name}.yaml", None, Stage(f"conf/paper/{name}.yaml")


def empty_model(module: Any, name: str) -> Any:
    """As under bf16-mixed: frozen matrices in bfloat16, and all else in float32."""
    loader = transformers.AutoModel if isinstance(module, RewardModule) else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model, config = loader.from_config(SHAPES[name]), module.backbone_config
        adapters = getattr(module, "clusters", 1)
        pretrained.freeze(model, Passes(model.base_model).layers, config.frozen, config.lora_rank, adapters)
    for part in model.modules():
        if pretrained.is_matmul(part) and not pretrained.is_trained(part):
            part.to(torch.bfloat16)
    return model


def activation_bytes(model: Any, tokens: int) -> int:
    """What autograd keeps of a full pass, with autocast's copies of the trained weights."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        tensors = dict(model.base_model.named_parameters()) | dict(model.base_model.named_buffers())
        fake = {
            n: torch.empty(t.shape, dtype=t.dtype, requires_grad=t.requires_grad) for n, t in tensors.items()
        }
        ids, mask = torch.zeros(1, tokens, dtype=torch.long), torch.zeros(1, 1, tokens, tokens)
        inputs = {"input_ids": ids, "position_ids": ids, "attention_mask": mask, "use_cache": False}
        kept = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t)
        with torch.autocast("cpu", torch.bfloat16), hooks:
            torch.func.functional_call(model.base_model, fake, (), inputs)
        storages = {t.untyped_storage() for t in kept} - {t.untyped_storage() for t in fake.values()}
        return sum(storage.nbytes() for storage in storages)


def cache_bytes(module: Any, width: int) -> int:
    if isinstance(module, SFT | PPO):
        return 0
    if module.backbone_config.frozen == 1:
        return 2 * COMPARISONS * width * 4
    tokens = (
        RATINGS * (POST + SUMMARY) if isinstance(module, AxesReward) else COMPARISONS * (POST + 2 * SUMMARY)
    )
    return tokens * width * 2


def main() -> None:
    rows, followed = [], 0
    for label, name, stage in stages():
        module = Configured.of([stage.config or ""], stage.settings).model
        model = empty_model(module, name or module.backbone_config.name)
        weights = sum(weight.nbytes for weight in model.parameters())
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        # A gradient and two moments; and a policy without adapters keeps a bfloat16 reference of these parts.
        has_reference = not isinstance(module, RewardModule) and not module.backbone_config.lora_rank
        held = weights + trained * (12 + 2 * has_reference) + followed * isinstance(module, PPO)
        if isinstance(module, AxesReward):
            followed = weights - 2 * trained  # all frozen by the time that PPO follows it
        activations = activation_bytes(model, module.backbone_config.pass_tokens or PASS_TOKENS)
        run = weights + 2 * trained * has_reference
        sizes = (
            held,
            activations,
            held + activations,
            cache_bytes(module, model.config.hidden_size),
            run,
            12 * trained,
        )
        counts = (sum(weight.numel() for weight in model.parameters()), trained)
        rows.append([label, *(f"{n / 1e9:.2f}B" for n in counts), *(f"{size / 1e9:.0f}" for size in sizes)])
    sizes_in_gb = ["weights and AdamW", "activations", "GPU", "cache", "model", "checkpoint"]
    print(table(["run", "parameters", "trained", *sizes_in_gb], rows))


if __name__ == "__main__":
    main()
