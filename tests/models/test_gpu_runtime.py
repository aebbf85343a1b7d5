"""What only a GPU does, on a real one or on the stand-in, against the CPU and stock transformers."""

from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hetrlhf.errors import InputError
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.backbone import Backbone, BackboneConfig, describe
from hetrlhf.models.laplace import Laplace
from hetrlhf.models.linear_head import LinearHead
from hetrlhf.models.policy import Policy
from hetrlhf.models.policy.sampling import sample
from hetrlhf.runtime import devices, flash, private
from hetrlhf.runtime.cache import fingerprint
from hetrlhf.runtime.packing import make_packs
from hetrlhf.runtime.tokens import Tokens, to_bytes, to_ids
from tests import tiny
from tests.models.test_packing import ITEMS
from tests.stand_in_gpu import CUDA, flash_attention, some_gpu, stand_in_gpu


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
@pytest.mark.parametrize("architecture", ["qwen3", "mistral", "gemma3_text", "gpt2"])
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


@pytest.mark.parametrize(("free", "place"), [(10**9, "cuda"), (10**5, "cpu")])
def test_a_model_loads_onto_the_gpu_if_it_fits_and_tf32_does_not_fail_its_checks(tiny_model, free, place):
    config = BackboneConfig(tiny_model(language_head=True), frozen=0.5)
    expected = Policy(config)
    torch.set_float32_matmul_precision("high")
    try:
        with some_gpu(), devices.working_on(CUDA), mock.patch.object(devices, "free_bytes", lambda _: free):
            policy = Policy(config)
            assert {weight.device.type for weight in policy.parameters()} == {place}
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (policy.shortcuts, policy.decoders) == (expected.shortcuts, expected.decoders)


def test_a_fingerprint_follows_the_weights_and_not_the_device():
    weight = torch.randn(300, 70, generator=torch.Generator().manual_seed(0))
    changed = [weight, -weight, weight.flip(0), weight.flip(1), weight.T, weight.bfloat16(), weight[1:]]
    for place in ((0, 0), (150, 1), (299, 69)):
        changed.append(weight.clone())
        changed[-1][place] = weight[place].nextafter(torch.tensor(9.0))
    with some_gpu():
        assert [fingerprint(each.to(CUDA)) for each in changed] == list(map(fingerprint, changed))
    assert len(set(map(fingerprint, changed))) == len(changed)
    assert fingerprint(weight.view(-1)[1:]) == fingerprint(weight.view(-1)[1:].clone())


@pytest.mark.parametrize("labels", [10, 100])
def test_a_wide_posterior_is_the_cpu_s(labels):
    feedback = read_feedback(tiny.simulated_rows(labels=labels, prompts=200))
    features = torch.randn(len(feedback.responses), 256, generator=torch.Generator().manual_seed(0))
    member = torch.zeros(len(feedback), dtype=torch.long)
    seen = LinearHead(256, 1).observations(describe(feedback, features), feedback, member)
    with torch.no_grad():
        expected = Laplace.of(seen)
        with some_gpu() as gpu, devices.working_on(CUDA):
            found = Laplace.of(seen)
    assert gpu.operations
    torch.testing.assert_close((found.centres, found.values), (expected.centres, expected.values))


def test_sampling_draws_the_cpu_s_tokens(tiny_model):
    policy = Policy(BackboneConfig(tiny_model(language_head=True), frozen=1))
    policy.text.stops = list(range(1, 20))
    arguments = ["Plan a trip.", "Go."], 6, 32, [[0], [1]]
    expected = sample(policy, *arguments)
    with some_gpu():
        assert sample(policy.place("fp32"), *arguments).items == expected.items
        assert len(expected.lengths.unique()) > 3
        policy.model.get_input_embeddings().weight.data[20:] = torch.nan
        with pytest.raises(InputError, match="not finite"):
            sample(policy, *arguments)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the stand-in counts syncs")
def test_the_host_waits_once_in_eight_tokens_and_never_inside_a_pass(tiny_model):
    policy = Policy(BackboneConfig(tiny_model(language_head=True), frozen=0.5, cache_gb=0))
    policy.text.stops = []
    items = [Tokens(to_bytes([5, 6, 7]), to_bytes([8, last])) for last in (9, 10)]
    with stand_in_gpu() as gpu:
        policy.place("bf16")(items)  # the kernel's check waits

        def syncs(work, *arguments):
            before = gpu.syncs
            work(policy, *arguments)
            return gpu.syncs - before

        short, long = (syncs(sample, ["Plan a trip.", "Go."], 6, tokens, [[0], [1]]) for tokens in (8, 32))
        assert long - short == (32 - 8) // 8
        assert syncs(lambda policy: policy(items).sum().backward()) == 0
