"""Small random models, and short ways to train on them."""

import json

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
POLICIES = ("sft", "dpo", "pop_dpo", "cluster_dpo", "ppo")
_SIZES = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "llama": _LLAMA,
    "qwen3": _LLAMA,
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "mistral": _LLAMA | {"sliding_window": 12},
    "gemma2": _LLAMA | {"sliding_window": 12},
    "gemma3_text": _LLAMA
    | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt2": {"n_positions": 64},
    "gptj": {"rotary_dim": 4, "n_positions": 64},
    "gpt_neox": {"intermediate_size": 48},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_layers": 4},
    "bloom": {},
    "mamba": {"state_size": 4},
    "bert": {"intermediate_size": 48},
}


def tokenizer(encoder=False):
    """Byte-level BPE that has learned the simulated texts. It adds BOS, and pads with EOS."""
    import tokenizers
    import transformers

    from hetrlhf.feedback.simulate import Simulation, simulate

    feedback = simulate(Simulation(rank=8)).feedback
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer, core.decoder = byte_level, tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(feedback.prompts + feedback.responses, trainer)
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>" if encoder else "<s> $A", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def build(folder, architecture="llama", seed=0, language_head=False, labels=None, **settings):
    """With `labels`, a sequence classifier."""
    import torch
    import transformers

    ids = {"vocab_size": 600, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    sizes = _SIZES | ids | {"initializer_range": 0.15} | ARCHITECTURES[architecture] | settings
    torch.manual_seed(seed)
    kind = transformers.AutoModelForCausalLM if language_head else transformers.AutoModel
    if labels:
        kind, sizes["num_labels"] = transformers.AutoModelForSequenceClassification, labels
    kind.from_config(transformers.AutoConfig.for_model(architecture, **sizes)).save_pretrained(folder)
    tokenizer(encoder=architecture == "bert").save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def simulated_rows(split="train", **settings):
    from hetrlhf.feedback.simulate import Simulation, simulate

    rows = simulate(Simulation(**{"annotators": 4, "labels": 10, "prompts": 12} | settings)).rows
    return [row | {"split": split} for row in rows] if split else rows


def train(module, data, ckpt_path=None, **options):
    """Fit with a plain Trainer."""
    import lightning

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    plain = {"accelerator": "cpu", "max_epochs": 1, "enable_model_summary": False}
    trainer = lightning.Trainer(**quiet | plain | options)
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    return trainer


def fit(config, backbone, data, run_dir, resume=False, **settings):
    """`hetrlhf.fit` on a reward or policy config; in a setting's name, `__` stands for a dot."""
    import hetrlhf

    common = {"model.backbone.name": backbone, "data.path": data, "trainer.accelerator": "cpu"}
    common |= {"trainer.precision": "32-true", "trainer.enable_progress_bar": False}
    given = {name.replace("__", "."): value for name, value in settings.items()}
    folder = "policy" if config in (*POLICIES, "personal") else "reward"
    return hetrlhf.fit(f"conf/{folder}/{config}.yaml", common | given, run_dir=run_dir, resume=resume)
