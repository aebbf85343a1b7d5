from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hetrlhf import InputError
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.config import BackboneConfig
from hetrlhf.models.policy import REFERENCE, Policy, sampling, vocabulary
from hetrlhf.models.policy.outcomes import log_ratios
from hetrlhf.models.policy.sampling import sample
from hetrlhf.runtime.tokens import Tokens, count, to_bytes, to_ids
from tests import tiny, words

CAUSAL = [name for name in tiny.ARCHITECTURES if name != "bert"]
PROMPTS = ["Plan a 3-day trip to Oslo.", "Go", "Take the train. Travel alone. Come in snowy winter. ", "Go"]


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


def ids(tokens):
    return to_ids(tokens).tolist()


def encoded(policy, *pairs):
    return policy.text.encode(read_feedback([{"prompt": p, "response": r} for p, r in pairs]))


def nudged(policy):
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    return policy


@pytest.fixture(scope="module")
def llama(tiny_model):
    folder = tiny_model(language_head=True)
    return Policy(BackboneConfig(folder, 0.5, pass_tokens=24, cache_gb=0)), stock(folder)


@pytest.mark.parametrize("architecture", CAUSAL)
def test_log_probabilities_and_greedy_text_are_those_of_transformers(architecture, tiny_model):
    folder = tiny_model(architecture, language_head=True)
    policy, model = Policy(BackboneConfig(folder, 0.5)), stock(folder)
    items = encoded(policy, *((p, r) for p in PROMPTS[:3] for r in (" Rent a sports car.", "")))
    for item, found in zip(items, policy(items)[..., 0].detach().double(), strict=True):
        expected = words.plain_log_probability(model, ids(item.prompt), ids(item.response))
        torch.testing.assert_close(found[: len(expected)], expected, atol=1e-4, rtol=0)
        assert not found[len(expected) :].any()
    for prompts, length in ((PROMPTS, 18), (PROMPTS[1:2], 5)):  # past a sliding window, and within one
        for item in sample(policy, prompts, 2, length, [[0]] * len(prompts), temperature=0).items[::2]:
            text = torch.tensor([ids(item.prompt) + ids(item.response)])
            logits = model(input_ids=text).logits[0, count(item.prompt) - 1 : -1]
            assert logits.argmax(-1).tolist() == ids(item.response)


def test_common_architectures_share_a_prompts_keys(tiny_model):
    for architecture in ("llama", "qwen3", "gpt2", "gptj", "gpt_neox"):
        policy = Policy(BackboneConfig(tiny_model(architecture, language_head=True), 1))
        assert [kind.__name__ for kind in policy.decoders] == [
            "SharedPromptDecoder",
            "StockDecoder",
            "Decoder",
        ]


@given(
    st.lists(
        st.tuples(*[st.lists(st.integers(2, 5), min_size=1, max_size=n) for n in (2, 9)]),
        min_size=1,
        max_size=9,
    )
)
def test_any_packing_gives_each_item_its_own_log_probabilities(llama, pairs):
    policy, model = llama
    with torch.no_grad():
        found = policy([Tokens(to_bytes(p), to_bytes(r)) for p, r in pairs]).sum((1, 2)).double()
    expected = torch.stack([words.plain_log_probability(model, p, r).sum() for p, r in pairs])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_others_tokens_are_read_and_do_not_count(llama):
    (policy, model), prompt, response = llama, [2, 3], [4, 5, 3, 2, 4, 1]
    whole = Tokens(to_bytes(prompt), to_bytes(response))
    with torch.no_grad():
        found = policy([whole._replace(others=((1, 3), (4, 5))), whole]).sum((1, 2)).double()
    plain = words.plain_log_probability(model, prompt, response)
    torch.testing.assert_close(found, torch.stack([plain[[0, 3, 5]].sum(), plain.sum()]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("held_logits", [2**27, 1])
def test_the_gradient_is_that_of_transformers(held_logits, tiny_model, monkeypatch):
    monkeypatch.setattr(vocabulary, "_HELD_LOGITS", held_logits)
    folder = tiny_model(language_head=True, tie_word_embeddings=True)
    policy, model = Policy(BackboneConfig(folder, 0)), stock(folder)
    items = encoded(policy, *((PROMPTS[0], " Travel alone." * n) for n in (1, 4, 9)))
    policy(items).sum().backward()
    for item in items:
        text = torch.tensor([ids(item.prompt) + ids(item.response)])
        labels = text.where(torch.arange(text.shape[1]) >= count(item.prompt), -100)
        (-model(input_ids=text, labels=labels).loss * count(item.response)).backward()
    for ours, theirs in zip(policy.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("settings", [{"frozen": 0}, {"frozen": 0.5}, {"frozen": 0.5, "lora_rank": 2}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_reference_stays_as_it_was(settings, dtype, tiny_model):
    folder = tiny_model(language_head=True, tie_word_embeddings=True, attention_dropout=0.5)
    policy = Policy(BackboneConfig(folder, **settings)).compute_in(dtype).train()
    items = encoded(policy, (PROMPTS[0], " Take the train."))
    before = policy(items).detach()
    assert log_ratios(policy, items, 0).item() == 0
    assert torch.equal(nudged(policy)(items, REFERENCE), before)
    assert log_ratios(policy, items, 0).abs() > 0.01


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_samples_follow_the_log_probabilities_whatever_the_checkpoint_asks(temperature, tmp_path):
    folder = words.build(tmp_path)
    transformers.GenerationConfig(do_sample=True, top_k=1, min_new_tokens=2, eos_token_id=1).save_pretrained(
        folder
    )
    policy = nudged(Policy(BackboneConfig(folder, 0), temperature=temperature))
    responses = words.all_responses(2)
    items = words.as_items(policy, "a b", responses)
    with torch.no_grad():
        exact, reference = (policy(items, member).sum((1, 2)) for member in (0, REFERENCE))
    plain = words.plain_log_probability(stock(folder), [2, 3], responses[40], temperature).sum()
    assert reference[40].item() == pytest.approx(plain.item(), abs=1e-3)
    assert exact.exp().sum().item() == pytest.approx(1, abs=1e-4)
    drawn = sample(policy, ["a b"], 6000, 2, [[0]]).items
    counts = Counter(drawn)
    assert (torch.tensor([counts[item] / 6000 for item in items]) - exact.exp()).abs().sum() / 2 < 0.035
    kl = float(exact.exp() @ (exact - reference))
    assert kl > 0.05
    assert log_ratios(policy, drawn, 0).mean().item() == pytest.approx(kl, abs=0.04)


def test_a_prompts_samples_do_not_depend_on_its_batch_or_decoder(tmp_path, monkeypatch):
    language = words.build(tmp_path, likely=12)
    policy, prompts = Policy(BackboneConfig(language, 1)), ["a", "b c d", "", "a"]
    seeds = [[7, at] for at in range(4)]
    together = sample(policy, prompts, 9, 20, seeds)
    assert together.lengths.min() == 1 and together.lengths.max() == 20
    assert together.texts[:9] != together.texts[27:]
    assert sample(policy, prompts[1:2], 9, 20, seeds[1:2]).texts == together.texts[9:18]
    for _ in range(2):
        policy.decoders.pop(0)
        assert sample(policy, prompts, 9, 20, seeds).texts == together.texts
    monkeypatch.setattr(sampling, "_MOST_ROWS", 4)
    assert sample(policy, prompts, 9, 20, seeds).texts == together.texts


def test_responses_end_in_a_stop_token_unless_they_were_cut(tiny_model):
    policy = Policy(BackboneConfig(tiny_model(language_head=True), 1, max_length=16))
    empty, short, long = encoded(policy, *((PROMPTS[2], r) for r in ("", "</s>", " Travel alone." * 20)))
    assert ids(empty.response) == [1]
    assert ids(short.response).count(1) == 1 and policy.text.decode([short.response]) == ["</s>"]
    assert long.truncated and not policy.text.finished(long.response)
    assert (count(long.prompt), count(long.response)) == (2, 14)
    assert policy([empty, short, long]).isfinite().all()


def test_training_and_sampling_see_the_same_prompt_with_one_bos(llama):
    policy, _ = llama
    for prompt in (PROMPTS[2], [{"role": "user", "content": "Hello "}]):
        feedback = read_feedback([{"prompt": prompt, "response": response} for response in ("Go", " Go")])
        drawn = sample(policy, feedback.prompts, 1, 2, [[0]]).items
        (seen,) = {item.prompt for item in [*policy.text.encode(feedback), *drawn]}
        assert ids(seen).count(0) == 1


def test_a_chat_response_ends_as_the_template_ends_a_turn(tmp_path):
    folder = tiny.build(tmp_path, language_head=True)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<s>\n{% endfor %}")
    policy = Policy(BackboneConfig(str(folder), 1))
    chat, plain = encoded(policy, ([{"role": "user", "content": "Go"}], "Go"), ("Go", "Go"))
    assert (ids(chat.response)[-1], ids(plain.response)[-1], policy.text.stops) == (0, 1, [0, 1])


@pytest.mark.parametrize(("offset", "dtype"), [(0, torch.bfloat16), (1000, torch.float32)])
def test_a_model_that_bf16_would_change_runs_in_float32(offset, dtype, tmp_path):
    model = stock(folder := words.build(tmp_path))
    model.get_output_embeddings().weight.data[:, 0] += offset  # to every logit
    model.save_pretrained(folder)
    policy = Policy(BackboneConfig(folder, 0.5)).compute_in(torch.bfloat16)
    found = policy(words.as_items(policy, "a", [[3, 4, 1]]))[0, :, 0].double()
    torch.testing.assert_close(found, words.plain_log_probability(model, [2], [3, 4, 1]), atol=0.05, rtol=0)
    assert policy.passes.dtype == dtype


def test_an_encoder_is_no_policy(tiny_model):
    with pytest.raises(InputError, match="needs a causal language model"):
        Policy(BackboneConfig(tiny_model("bert", language_head=True)))
