"""One policy as a stock `AutoModelForCausalLM` folder, or as a peft adapter."""

import copy
from pathlib import Path

import peft
import transformers
from peft.utils.constants import DUMMY_TARGET_MODULES, SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file
from torch import Tensor

from hetrlhf.models.policy import REFERENCE, Policy
from hetrlhf.runs.export_text import chat_template, own_template, write_card
from hetrlhf.runtime import pretrained
from hetrlhf.runtime.adapters import BASE_FOLDER


def export_merged(policy: Policy, member: int, folder: Path) -> None:
    _make_ready_to_sample(policy)
    policy.save(folder, policy.fixed_adapter(member))
    _write_card(policy, member, folder, adapter=False)


def export_adapter(policy: Policy, member: int, folder: Path, destination: Path) -> None:
    """The reference goes with it, since it may be an SFT run or rounded to bfloat16, and so on no hub.

    `destination` is where `folder` will stand: peft finds the reference by its full path.
    """
    _make_ready_to_sample(policy)
    config, weights = _lora(policy, member) if policy.config.lora_rank else _whole_modules(policy)
    config.task_type, config.inference_mode = "CAUSAL_LM", True
    config.base_model_name_or_path = str(destination.resolve() / BASE_FOLDER)
    pretrained.save_pretrained(policy.side(REFERENCE)[0], policy.text.tokenizer, folder / BASE_FOLDER, None)
    config.save_pretrained(folder)
    tensors = {f"base_model.model.{name}": weight.detach().clone() for name, weight in weights.items()}
    save_file(tensors, folder / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})
    policy.text.tokenizer.save_pretrained(folder)
    _write_card(policy, member, folder, adapter=True)


def _lora(policy: Policy, member: int) -> tuple[peft.LoraConfig, dict[str, Tensor]]:
    name = pretrained.adapter_name(policy.fixed_adapter(member))
    weights = peft.get_peft_model_state_dict(policy.model, adapter_name=name, save_embedding_layers=False)
    return copy.deepcopy(policy.model.peft_config[name]), weights


def _whole_modules(policy: Policy) -> tuple[peft.LoraConfig, dict[str, Tensor]]:
    """An adapter without LoRA: it replaces each module that was trained, both users of a tied weight too."""
    trained = {policy.model.get_parameter(name) for name in policy.own_weights()}
    weights = {name: p for name, p in policy.model.named_parameters(remove_duplicate=False) if p in trained}
    owners = {name.rpartition(".")[0] for name in weights}
    outermost = sorted(name for name in owners if not any(name.startswith(f"{other}.") for other in owners))
    return peft.LoraConfig(target_modules=DUMMY_TARGET_MODULES, modules_to_save=outermost), weights


def _make_ready_to_sample(policy: Policy) -> None:
    """Other tools should sample as we do: the full softmax at our temperature, until any stop token."""
    text, tokenizer = policy.text, policy.text.tokenizer
    if tokenizer.chat_template is None:
        tokenizer.chat_template = chat_template(text, ending=tokenizer.eos_token)
    else:
        tokenizer.chat_template = own_template(text)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    for model in (policy.model, policy.side(REFERENCE)[0]):
        model.config.use_cache = True
        model.generation_config = transformers.GenerationConfig(
            do_sample=True,
            temperature=policy.temperature,
            top_k=0,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=text.stops,
            pad_token_id=tokenizer.pad_token_id,
        )


def _write_card(policy: Policy, member: int, folder: Path, adapter: bool) -> None:
    about = {"member": policy.members[member], "temperature": float(policy.temperature), "adapter": adapter}
    write_card(folder, "policy.md.jinja", policy.text, base_model=policy.config.name, **about)
