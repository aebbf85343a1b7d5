"""FlashAttention on packed rows: the real kernel on a GPU, and elsewhere a plain statement of it."""

from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.runtime import flash, private
from hetrlhf.runtime.packing import make_packs
from hetrlhf.runtime.tokens import Tokens, to_bytes, to_ids
from tests.models.test_packing import ITEMS
from tests.stand_in_gpu import CUDA, flash_attention, some_gpu


@pytest.fixture(autouse=True)
def _checked_afresh():
    flash.is_exact.cache_clear()
    yield
    flash.is_exact.cache_clear()


@given(ITEMS, st.sampled_from([None, 1, 3]))
def test_sequences_see_what_the_mask_shows(items, window):
    for pack in make_packs(items, 40, packed=True):
        length = pack.padding_mask().sum()
        nothing, identity = torch.zeros(pack.shape[1], 1, 1), torch.eye(pack.shape[1])[:, None]
        with mock.patch.object(private, "flash_attention", flash_attention):
            shares = flash.Sequences.of(pack, window, nothing.device).attend(nothing, nothing, identity, 1)
        assert torch.equal(shares[:length, 0] > 0, pack.visibility(window)[:length])


@pytest.mark.parametrize("held_tokens", [0, 8192])
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma3_text", "gpt2"])
def test_features_and_gradients_are_those_of_one_text_at_a_time(tiny_model, architecture, held_tokens):
    folder = tiny_model(architecture, initializer_range=0.05)
    ids = torch.randint(5, 600, (80,), generator=torch.Generator().manual_seed(0)).tolist()
    items = [Tokens(to_bytes(ids[: 9 + at // 3 * 8]), to_bytes(ids[9 * at : 10 * at + 5])) for at in range(6)]
    direction = torch.linspace(-1, 1, 32)
    stock = transformers.AutoModel.from_pretrained(folder).eval()
    texts = [torch.tensor(to_ids(item.prompt + item.response)).long()[None] for item in items]
    expected = torch.stack([stock(text).last_hidden_state[0, -1] for text in texts])
    (expected @ direction).sum().backward()
    with some_gpu(), mock.patch.object(private, "flash_attention", wraps=private.flash_attention) as kernel:
        backbone = Backbone(BackboneConfig(folder, frozen=0, held_tokens=held_tokens)).place("bf16")
        features = backbone(items).cpu()
        (features @ direction).sum().backward()
        found = torch.cat([weight.grad.cpu().flatten() for weight in backbone.model.parameters()])
    wanted = torch.cat([weight.grad.flatten() for weight in stock.parameters()])
    assert kernel.call_count >= 2 + 4  # the check, and each layer
    assert (features - expected).norm() < 0.02 * expected.norm()
    assert (found - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.parametrize("fault", ["no window", "no gradient", "refusal"])
def test_a_faulty_kernel_is_not_used(fault, caplog):
    def faulty(query, key, value, starts, longest, window, scale):
        if fault == "refusal":
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer")
        key, window = (
            key.detach() if fault == "no gradient" else key,
            None if fault == "no window" else window,
        )
        return flash_attention(query, key, value, starts, longest, window, scale)

    with some_gpu():
        assert flash.is_exact(CUDA, torch.bfloat16, 64)
        with mock.patch.object(private, "flash_attention", faulty):
            assert not flash.is_exact(CUDA, torch.bfloat16, 32)
    assert "attention is slower" in caplog.text
