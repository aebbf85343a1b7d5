"""Checkpoints on which transformers' and peft's defaults would give a wrong model, or a lost one."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import hetrlhf
from hetrlhf import InputError
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.policy import Policy
from hetrlhf.runs.folder import save
from tests import tiny

ROWS = [{"prompt": "Plan a trip.", "response": text} for text in (" Take the train.", "#" * 60)]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def quantise(folder):
    edit(folder / "config.json", quantization_config={"quant_method": "exl2"})


def lose_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()


def add_adapter(folder):
    model = transformers.AutoModel.from_pretrained(folder)
    peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [(quantise, "quantised"), (lose_tokenizer, "files are missing"), (add_adapter, "peft adapter")],
)
def test_a_folder_that_would_load_as_another_model_is_refused(change, cause, tiny_model, tmp_path):
    change(folder := shutil.copytree(tiny_model("bert"), tmp_path / "model"))
    with pytest.raises(InputError, match=cause):
        Backbone(BackboneConfig(str(folder)))


def test_lora_where_peft_has_none_is_refused(tiny_model):
    with pytest.raises(InputError, match="peft cannot put LoRA"):
        Backbone(BackboneConfig(tiny_model("mamba"), lora_rank=2))


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("mpnet", {}),
        ("deberta-v2", {"relative_attention": True, "pos_att_type": ["c2p"], "norm_rel_ebd": "layer_norm"}),
        ("mixtral", {"router_jitter_noise": 0.1, "num_local_experts": 4, "num_key_value_heads": 2}),
    ],
)
def test_training_sees_the_model_that_is_saved(architecture, settings, tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.ARCHITECTURES, architecture, {"intermediate_size": 48})
    trained = Backbone(BackboneConfig(str(tiny.build(tmp_path / "start", architecture, **settings)), 0.5))
    before = trained.represent(read_feedback(ROWS)).features  # this fills the cache
    for weight in filter(lambda weight: weight.requires_grad, trained.parameters()):
        weight.data += 0.1 * torch.randn_like(weight)
    trained.save(tmp_path / "saved")
    saved = Backbone(BackboneConfig(str(tmp_path / "saved"), 0.5, cache_gb=0)).eval()
    ours, theirs = (each.represent(read_feedback(ROWS)).features for each in (trained, saved))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert (ours - before).abs().max() > 0.1


def test_a_config_that_misdescribes_its_checkpoint_still_gives_a_run_that_loads(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(language_head=True), tmp_path / "model")
    edit(folder / "config.json", tie_word_embeddings=True)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.9, "eos_token_id": [1, 7]}))
    save(policy := Policy(BackboneConfig(str(folder))), tmp_path / "run")
    loaded, items = hetrlhf.load(tmp_path / "run"), policy.text.encode(read_feedback(ROWS))
    torch.testing.assert_close(loaded(items), policy(items), atol=1e-4, rtol=1e-4)
    assert loaded.text.stops == [1, 7]


def test_a_missing_pooler_does_not_rename_the_cache(tiny_model, tmp_path):
    path = shutil.copytree(tiny_model("bert"), tmp_path / "model") / "model.safetensors"
    save_file({name: weight for name, weight in load_file(path).items() if "pooler" not in name}, path)
    assert len({Backbone(BackboneConfig(str(path.parent), 1)).cache.path for _ in range(2)}) == 1


def test_under_longrope_a_long_text_does_not_change_its_neighbours(tiny_model):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}
    rope |= {"rope_theta": 1e4, "original_max_position_embeddings": 32}
    folder = tiny_model(max_position_embeddings=128, rope_parameters=rope)
    backbone = Backbone(BackboneConfig(folder, 1, cache_gb=0))
    beside, alone = (backbone.represent(read_feedback(rows)).features[0] for rows in (ROWS, ROWS[:1]))
    torch.testing.assert_close(beside, alone, atol=1e-4, rtol=1e-4)


def test_a_soft_cap_on_attention_is_applied(tiny_model):
    folder = tiny_model("gemma2", attn_logit_softcapping=0.1)
    backbone, ids = Backbone(BackboneConfig(folder, 1)), torch.arange(5, 15)[None]
    eager = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")
    torch.testing.assert_close(backbone.passes.run(input_ids=ids), eager(ids).last_hidden_state)
