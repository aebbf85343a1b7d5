import functools

import pytest
import torch
import transformers

from hetrlhf import InputError
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.runtime.passes import Passes
from hetrlhf.runtime.tokens import to_ids
from tests.tiny import ARCHITECTURES, simulated_rows

RUN_UNPACKED = {"gpt_neo", "bloom", "mamba", "bert"}
# Far more tokens than a tile or a sliding window.
FEEDBACK = read_feedback(simulated_rows(labels=3, prompts=3))


def one_at_a_time(folder, items, **options):
    """The reference: stock transformers on each text alone."""
    model = transformers.AutoModel.from_pretrained(folder, **options).eval()
    features = []
    for item in items:
        states = model(torch.tensor([to_ids(item.prompt + item.response).tolist()])).last_hidden_state[0]
        features.append(
            states[len(item.prompt) // 4 :].mean(0) if model.config.model_type == "bert" else states[-1]
        )
    return model, torch.stack(features)


def backward(features):
    (features * torch.randn(features.shape, generator=torch.Generator().manual_seed(0))).sum().backward()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_packed_cached_and_plain_passes_agree(tiny_model, empty_cache, architecture, monkeypatch):
    backbone = Backbone(BackboneConfig(tiny_model(architecture), frozen=0.5))
    assert backbone.shortcuts.packed == (architecture not in RUN_UNPACKED)
    items = backbone.text.encode(FEEDBACK)
    reference, expected = one_at_a_time(tiny_model(architecture), items)
    backward(expected)
    for _ in ("computed", "cached"):
        backbone.zero_grad()
        features = backbone(items)
        torch.testing.assert_close(features, expected, atol=1e-4, rtol=1e-4)
        backward(features)
        trained = {name: weight for name, weight in backbone.model.named_parameters() if weight.requires_grad}
        assert 0 < len(trained) < len(list(reference.parameters()))
        for name, weight in trained.items():
            torch.testing.assert_close(weight.grad, reference.get_parameter(name).grad, atol=1e-3, rtol=1e-3)
        monkeypatch.setattr(Passes, "trunk", lambda *_: pytest.fail("the frozen layers ran again"))


@pytest.mark.parametrize("backend", ["eager", "sdpa"])
def test_the_block_mask_is_exact_on_each_attention_backend(tiny_model, backend):
    backbone = Backbone(BackboneConfig(tiny_model(), frozen=0))
    backbone.model.set_attn_implementation(backend)
    backbone.shortcuts = type(backbone.shortcuts)(packed=True)
    items = backbone.text.encode(FEEDBACK)
    torch.testing.assert_close(backbone(items), one_at_a_time(tiny_model(), items)[1], atol=1e-4, rtol=1e-4)


def test_an_architecture_that_packs_wrongly_is_reported(tiny_model, caplog):
    Backbone(BackboneConfig(tiny_model("mamba")))
    assert "runs unpacked" in caplog.text


@pytest.mark.parametrize(
    "settings", [{"pack": False}, {"pass_tokens": 70}, {"pass_tokens": 70, "held_tokens": 0}]
)
def test_padding_splitting_and_recomputing_change_nothing(tiny_model, settings):
    plain, other = (Backbone(BackboneConfig(tiny_model(), 0.5, **given)) for given in ({}, settings))
    other.text.tokenizer.padding_side = "left"
    items = plain.text.encode(FEEDBACK)
    features = [plain(items), other(items)]
    torch.testing.assert_close(*features, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(other(items[3:4])[0], features[0][3], atol=1e-4, rtol=1e-4)
    list(map(backward, features))
    gradients = [backbone.model.layers[2].mlp.up_proj.weight.grad for backbone in (plain, other)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_bfloat16_is_close_to_float32(tiny_model):
    backbone = Backbone(BackboneConfig(tiny_model(), 0.5)).compute_in(torch.bfloat16)
    items = backbone.text.encode(FEEDBACK)
    reference, expected = one_at_a_time(tiny_model(), items)
    features = backbone(items)
    backward(features), backward(expected)
    assert 0 < (features - expected).norm() < 0.05 * expected.norm()
    ours, theirs = (model.layers[2].self_attn.k_proj.weight.grad for model in (backbone.model, reference))
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


def test_the_score_is_read_after_the_last_turn_when_pad_is_eos(tiny_model):
    backbone = Backbone(BackboneConfig(tiny_model(), 1, pooling="last", pack=False))
    turns = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello"},
        {"role": "user", "content": "?"},
    ]
    features = backbone.represent(
        read_feedback([{"prompt": turns, "chosen": "yes", "rejected": "yes!"}])
    ).features
    assert not torch.allclose(*features, atol=1e-2)


def test_dropout_in_the_config_is_off(tiny_model):
    backbone = Backbone(BackboneConfig(tiny_model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5), frozen=0)).train()
    items = backbone.text.encode(FEEDBACK)
    assert torch.equal(backbone(items), backbone(items))


def test_a_frozen_encoder_embeds_the_response_alone(tiny_model):
    backbone = Backbone(BackboneConfig(tiny_model("bert"), frozen=1))
    inputs = backbone.text.tokenizer(FEEDBACK.responses[0], return_tensors="pt")
    expected = (
        transformers.AutoModel.from_pretrained(tiny_model("bert"))(**inputs).last_hidden_state[0].mean(0)
    )
    torch.testing.assert_close(backbone.represent(FEEDBACK).features[0], expected, atol=1e-4, rtol=1e-4)


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(InputError, match=f"backbone {tmp_path}: cannot be loaded"):
        Backbone(BackboneConfig(str(tmp_path)))


@pytest.mark.parametrize("frozen", [0.5, 1])
def test_passes_side_by_side_match_stock_transformers(tiny_model, empty_cache, monkeypatch, request, frozen):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    backbone = Backbone(BackboneConfig(tiny_model(), frozen, pooling="last", pass_tokens=64))
    items = backbone.text.encode(FEEDBACK)
    if frozen < 1:
        backbone.represent(FEEDBACK)
        monkeypatch.setattr(Passes, "trunk", lambda *_: pytest.fail("the frozen layers ran again"))
    expected = one_at_a_time(tiny_model(), items)[1]
    torch.testing.assert_close(backbone.represent(FEEDBACK).features, expected, atol=1e-4, rtol=1e-4)
    assert torch.get_num_threads() == 2
    # The workers see the weights as they are now, not as they were when the workers began.
    backbone.model.norm.weight.data *= 2
    if frozen == 1:
        del backbone.cache
    torch.testing.assert_close(backbone.represent(FEEDBACK).features, 2 * expected, atol=1e-4, rtol=1e-4)
