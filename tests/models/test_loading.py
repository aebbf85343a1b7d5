"""What loading a backbone reads into memory, and what it may run."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import hetrlhf
from hetrlhf import InputError
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.policy import Policy
from hetrlhf.runtime.mapped import MappedWeight, mapped_weights, read_onto
from hetrlhf.runtime.passes import Passes
from hetrlhf.runtime.tokens import Tokens, to_bytes
from tests import tiny

ROWS = [{"prompt": "Plan a trip.", "response": text} for text in (" Take the train.", " Walk." * 40)]
REMOTE_CODE = """
import os
import transformers

os.environ["REMOTE_CODE_RAN"] = "yes"

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaModel):
    config_class = OwnConfig
"""


def addresses_of(path):
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(str(path))]
    return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it reads Linux's list of mapped files")
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_before_sharding_every_matrix_is_still_in_its_file(tiny_model, tmp_path, lora_rank):
    """The file has both float32 and bfloat16 matrices, as a run folder does."""
    Policy(BackboneConfig(tiny_model(language_head=True), 0.5)).compute_in(torch.bfloat16).save(tmp_path)
    config = BackboneConfig(str(tmp_path), 0.25, lora_rank)
    with mapped_weights():
        mapped = Policy(config).compute_in(torch.bfloat16)
    file = addresses_of(tmp_path / "model.safetensors")
    matrices = [p for name, p in mapped.named_parameters() if p.ndim > 1 and "lora" not in name]
    assert len(matrices) >= 30
    assert all(any(weight.stored().data_ptr() in span for span in file) for weight in matrices)
    plain = Policy(config).compute_in(torch.bfloat16)
    assert (mapped.shortcuts, mapped.decoders) == (plain.shortcuts, plain.decoders)
    assert mapped.reference_cache.path == plain.reference_cache.path


def test_a_mixture_s_experts_stay_in_their_file_and_are_rounded_when_frozen(tiny_model):
    folder = tiny_model("mixtral", initializer_range=0.02)
    stock = transformers.AutoModel.from_pretrained(folder)
    with mapped_weights():
        mapped = Backbone(BackboneConfig(folder, 0.5))
    experts = {name: weight for name, weight in mapped.model.named_parameters() if weight.ndim == 3}
    assert len(experts) == 8 and all(isinstance(weight, MappedWeight) for weight in experts.values())
    assert all(
        torch.equal(read_onto(own, own.device), stock.get_parameter(name)) for name, own in experts.items()
    )
    rounded = Backbone(BackboneConfig(folder, 0.5)).compute_in(torch.bfloat16)
    dtypes = [rounded.model.get_parameter(name).dtype for name in experts]
    assert dtypes == 4 * [torch.bfloat16] + 4 * [torch.float32]
    expected = stock(torch.tensor([[5, 6, 7]])).last_hidden_state[:, -1]
    assert (rounded([Tokens(b"", to_bytes([5, 6, 7]))]) - expected).norm() < 0.03 * expected.norm()


def test_start_up_checks_are_remembered_for_the_same_weights_alone(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HETRLHF_CACHE", str(tmp_path))
    monkeypatch.setattr("hetrlhf.runtime.packed_model._WEIGHTS_WORTH_REMEMBERING", 0)

    def loaded(folder):
        with mock.patch.object(Passes, "top", autospec=True, side_effect=Passes.top) as passes:
            policy = Policy(BackboneConfig(str(folder), 0.5)).compute_in(torch.bfloat16)
        return policy, passes.call_count

    (first, checked), (second, again) = (loaded(tiny_model(language_head=True)) for _ in range(2))
    assert (second.shortcuts, second.decoders) == (first.shortcuts, first.decoders)
    assert checked > again == 1  # that it is causal
    first.model.model.norm.weight.data[0] += 1
    first.save(tmp_path / "changed")
    assert loaded(tmp_path / "changed")[1] == checked


@pytest.fixture
def remote_model(tiny_model, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_model(), tmp_path / "remote")
    (folder / "own.py").write_text(REMOTE_CODE)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("REMOTE_CODE_RAN", "no")
    return folder


def test_remote_code_runs_only_when_the_user_asks(remote_model, tmp_path, monkeypatch):
    votes, run = tiny.write_rows(tmp_path / "votes.jsonl", tiny.simulated_rows(labels=2)), tmp_path / "run"
    with pytest.raises(InputError, match="trust_remote_code true"):
        tiny.fit("pooled", remote_model, votes, run)
    assert os.environ["REMOTE_CODE_RAN"] == "no"
    trained = tiny.fit("pooled", remote_model, votes, run, model__backbone__trust_remote_code=True).model
    assert os.environ["REMOTE_CODE_RAN"] == "yes"

    manifest = json.loads((run / "model/model.json").read_text())
    manifest["backbone"]["trust_remote_code"] = manifest["trust_remote_code"] = True
    (run / "model/model.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"own\.py has no place"):
        hetrlhf.load(run)
    with pytest.raises(InputError, match="a run folder cannot switch on"):
        hetrlhf.fit(run / "config.yaml", run_dir=tmp_path / "again")
    expected = trained.score("Plan.", [" Walk.", " Run."])
    torch.testing.assert_close(
        hetrlhf.load(run, trust_remote_code=True).score("Plan.", [" Walk.", " Run."]), expected
    )
    monkeypatch.setenv("HETRLHF_TRUST_REMOTE_CODE", "1")
    assert type(hetrlhf.load(run).backbone.model).__name__ == "OwnModel"


@pytest.mark.parametrize(
    ("architecture", "settings", "width"),
    [
        ("opt", {"word_embed_proj_dim": 16, "ffn_dim": 48}, 16),
        ("roberta", {"max_position_embeddings": 34, "intermediate_size": 48, "pad_token_id": 1}, 32),
    ],
)
def test_projected_states_and_offset_positions(tmp_path, monkeypatch, architecture, settings, width):
    monkeypatch.setitem(tiny.ARCHITECTURES, architecture, {})
    backbone = Backbone(BackboneConfig(str(tiny.build(tmp_path, architecture, **settings)), 0.5))
    computed, cached = (backbone.represent(read_feedback(ROWS)).features for _ in range(2))
    assert computed.shape == (2, width) == (2, backbone.width)
    torch.testing.assert_close(cached, computed)


def test_a_model_of_two_towers_gives_its_text_tower(tmp_path):
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=small, vision_config=small)
    (whole := transformers.CLIPModel(config)).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    models, ids = (Backbone(BackboneConfig(str(tmp_path), 1)).model, whole.text_model), torch.tensor([[5, 6]])
    torch.testing.assert_close(*(model(input_ids=ids).last_hidden_state for model in models))


def test_a_backbone_that_bfloat16_would_ruin_stays_in_float32(tiny_model):
    """Large biases on queries and keys, as pythia has, leave attention to the digits that are rounded off."""
    sound, fragile = (Backbone(BackboneConfig(tiny_model("gpt_neox", rotary_pct=0))) for _ in range(2))
    for layer in fragile.model.layers:
        layer.attention.query_key_value.bias.data.view(4, 3, 8)[:, 1] = 1000
    dtypes = [backbone.compute_in(torch.bfloat16).passes.dtype for backbone in (sound, fragile)]
    assert dtypes == [torch.bfloat16, torch.float32]
    assert {weight.dtype for weight in fragile.parameters()} == {torch.float32}
