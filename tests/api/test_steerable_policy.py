"""One policy for everyone, on a tiny model and two opposed camps of simulated annotators."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import hetrlhf
from hetrlhf.cli.main import main
from hetrlhf.feedback.read import read_feedback
from hetrlhf.functional.tilting import tilted
from hetrlhf.functional.tokens import most_likely
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.bayesian import fit_bayesian_head
from hetrlhf.models.policy.steerable import SteerablePolicy
from hetrlhf.models.reward import RewardModel
from hetrlhf.modules.policy import personal
from hetrlhf.runs.folder import save
from tests import tiny

PLANS = [" Take the train.", " Travel alone.", " Go to bed early."]
# Seven people rank the plans in that order, and three the other way round.
ORDERS = {f"p{at}": PLANS if at < 7 else PLANS[::-1] for at in range(10)}


def votes(name, order):
    return [
        {"prompt": f"Plan {at}.", "chosen": order[better], "rejected": order[worse], "annotator": name}
        for at in range(6)
        for better, worse in ((0, 1), (1, 2), (0, 2))
    ]


ROWS = [row | {"split": "train"} for name, order in ORDERS.items() for row in votes(name, order)]


@pytest.fixture(scope="module")
def reward(tiny_model, tmp_path_factory):
    feedback, backbone = read_feedback(ROWS), Backbone(BackboneConfig(tiny_model("bert"), frozen=1))
    head = fit_bayesian_head(texts := backbone.represent(feedback), feedback)
    clusters = {name: int(at >= 7) for at, name in enumerate(ORDERS)}
    model = RewardModel.personal(backbone, head, feedback.annotators, clusters)
    model.summarise(texts, feedback)
    save(model, folder := tmp_path_factory.mktemp("reward"))
    return folder


@pytest.fixture(scope="module")
def run(tiny_model, reward, tmp_path_factory):
    settings = {"model__reward__run": reward, "model__backbone__frozen": 0, "model__directions": 2}
    settings["model__beta"] = 0.5
    settings |= {"model__optimizer__learning_rate": 1e-3, "trainer__max_steps": 120, "trainer__logger": False}
    backbone = tiny_model(language_head=True, hidden_size=64, num_hidden_layers=2, initializer_range=0.3)
    return tiny.fit("personal", backbone, ROWS, tmp_path_factory.mktemp("policy"), **settings).run_dir


def responses(run, names, **options):
    rows = [{"prompt": "Plan 1."} | ({"annotator": name} if name else {}) for name in names]
    settings = {"temperature": 0, "max_new_tokens": 8, "precision": "fp32"} | options
    return [row["response"] for row in hetrlhf.generate(run, rows, **settings)]


def test_one_batch_serves_each_person_their_favourite(run):
    assert responses(run, ORDERS) == [order[0] for order in ORDERS.values()]
    assert [responses(run, [None], member=cluster)[0] for cluster in "01"] == [PLANS[0], PLANS[2]]
    together = responses(run, ["p0", "p9", "stranger"], temperature=3)
    assert together == [responses(run, [name], temperature=3)[0] for name in ("p0", "p9", "stranger")]


def test_the_implicit_reward_orders_each_person_s_pairs(run):
    extremes = [row for row in ROWS if PLANS[1] not in (row["chosen"], row["rejected"])]
    assert min(row["probability"] for row in hetrlhf.score(run, extremes)) > 0.5


def test_among_many_responses_it_learns_the_margins_of_those_never_drawn(
    tiny_model, reward, tmp_path, monkeypatch
):
    monkeypatch.setattr(personal, "_MANY_RESPONSES", len(PLANS))
    settings = {"model__reward__run": reward, "model__reward__pessimism": 0, "model__backbone__frozen": 0}
    settings |= {"model__optimizer__learning_rate": 1e-3, "trainer__max_steps": 80, "trainer__logger": False}
    backbone = tiny_model(language_head=True, hidden_size=64, num_hidden_layers=2, initializer_range=0.3)
    policy = tiny.fit("personal", backbone, ROWS, tmp_path, model__directions=1, **settings).model
    lesser = [row for row in ROWS if row["chosen"] == PLANS[1]]
    found, wanted = ([row["probability"] for row in hetrlhf.score(own, lesser)] for own in (policy, reward))
    assert min(found) > 0.5 and np.mean(found) == pytest.approx(np.mean(wanted), abs=0.12)


def test_a_fair_compromise_gives_the_minority_more_than_the_mean_does(run):
    fair, mean = (responses(run, [None] * 200, alpha=alpha, temperature=1) for alpha in (-np.inf, 0))
    assert fair.count(PLANS[2]) > mean.count(PLANS[2]) + 20


def test_people_join_and_leave_with_no_training(run, tmp_path):
    labels = tiny.write_rows(tmp_path / "dana.jsonl", votes("dana", PLANS[::-1])[:6])
    profile = str(tmp_path / "dana.profile")
    assert main(["adapt", str(run), str(labels), "--out", str(tmp_path / "more"), "--profile", profile]) == 0
    assert responses(tmp_path / "more", ["dana", "p0"]) == [PLANS[2], PLANS[0]]
    assert responses(run, [None], profile=profile) == [PLANS[2]]
    hetrlhf.forget(tmp_path / "more", "dana", tmp_path / "fewer")
    assert not any(b"dana" in path.read_bytes() for path in (tmp_path / "fewer").rglob("model.json"))
    assert responses(tmp_path / "fewer", ["p9"]) == [PLANS[2]]


@pytest.mark.parametrize("adapter", [False, True])
def test_a_person_exports_as_a_plain_model_or_lora(run, tmp_path, adapter):
    folder = hetrlhf.export(run, tmp_path / "out", member="p9", adapter=adapter)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base" if adapter else folder)
    model = peft.PeftModel.from_pretrained(model, folder) if adapter else model
    tokenizer, row = (
        transformers.AutoTokenizer.from_pretrained(folder),
        {"prompt": "Plan 1.", "response": PLANS[1]},
    )
    prompt = tokenizer(row["prompt"]).input_ids
    ids = torch.tensor([*prompt, *tokenizer(PLANS[1], add_special_tokens=False).input_ids, 1])
    chances = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[len(prompt) - 1 :]
    ours = hetrlhf.score(run, [row | {"annotator": "p9"}])[0]["reward"]
    assert ours == pytest.approx(0.5 * chances.sum().item(), abs=1e-3)
    assert not adapter or json.loads((folder / "adapter_config.json").read_text())["r"] == 12


def test_from_prompts_alone_it_learns_from_the_reference_s_samples(tiny_model, reward, run, tmp_path):
    """The reference is the population's policy, which writes either camp's favourite."""
    reference = hetrlhf.export(run, tmp_path / "reference", member="everyone")
    settings = {"model__reward__run": reward, "model__backbone__frozen": 0, "model__max_new_tokens": 8}
    settings |= {"trainer__max_steps": 20, "trainer__logger": False, "model__optimizer__learning_rate": 3e-4}
    prompts = [{"prompt": f"Plan {at}.", "split": "train"} for at in range(6)]
    own = tiny.fit("personal", reference, prompts, tmp_path / "run", model__samples=32, **settings).run_dir
    rows = [
        {"prompt": "Plan 1.", "chosen": PLANS[0], "rejected": PLANS[2], "annotator": name}
        for name in ("p0", "p9")
    ]
    first, last = (row["probability"] for row in hetrlhf.score(own, rows))
    assert first > 0.5 > last


def test_any_policy_has_an_implicit_reward(tiny_model, tmp_path):
    backbone = tiny_model(language_head=True)
    result = tiny.fit(
        "dpo", backbone, ROWS[:18], tmp_path, model__beta=0.2, model__optimizer__learning_rate=1e-2
    )
    ids = torch.tensor([*tiny.tokenizer()("Plan.").input_ids, *tiny.tokenizer()(PLANS[0]).input_ids[1:], 1])
    answer = len(ids) - len(tiny.tokenizer()("Plan.").input_ids)
    trained, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(folder)(ids[None]).logits[0, :-1].log_softmax(-1)
        for folder in (result.run_dir / "model/backbone", backbone)
    )
    by_hand = 0.2 * (trained - reference).gather(1, ids[1:, None])[-answer:].sum().item()
    found = hetrlhf.score(result.run_dir, [{"prompt": "Plan.", "response": PLANS[0]}])[0]["reward"]
    assert abs(by_hand) > 0.01 and found == pytest.approx(by_hand, abs=1e-4)


@given(st.lists(st.tuples(st.floats(-50, 50), st.integers(0, 2)), min_size=1), st.floats(0.05, 5))
def test_tilting_is_a_softmax_within_each_prompt(rows, beta):
    rewards, prompt = (torch.tensor(own) for own in zip(*rows, strict=True))
    for own in prompt.unique():
        expected = (rewards[prompt == own].double() / beta).softmax(0).float()
        torch.testing.assert_close(tilted(rewards, prompt, beta)[prompt == own], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("top_k", "top_p"), [(5, None), (None, 0.7), (20, 0.5), (1000, 1.0)])
def test_top_k_and_top_p_keep_what_transformers_keeps(top_k, top_p):
    logits = torch.randn(8, 50, generator=torch.Generator().manual_seed(0))
    expected = transformers.TopKLogitsWarper(top_k or 50)(None, logits / 0.7)
    expected = transformers.TopPLogitsWarper(top_p or 1.0)(None, expected)
    assert torch.equal(most_likely(logits, 0.7, top_k, top_p).isfinite(), expected.isfinite())


@torch.no_grad()
def test_a_response_that_several_people_share_is_read_from_the_cache_for_each(tiny_model, empty_cache):
    policy = SteerablePolicy(BackboneConfig(tiny_model(language_head=True), 0.5, lora_rank=4))
    (item,) = policy.text.encode(read_feedback([{"prompt": "Plan.", "response": PLANS[0]}]))
    alone = policy.log_likelihoods([item], torch.ones(1, 2))
    torch.testing.assert_close(policy.log_likelihoods([item] * 3, torch.ones(3, 2)), alone.expand(3))
