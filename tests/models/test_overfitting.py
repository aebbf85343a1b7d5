"""Pessimism where more is learned than the members' weights, on planted features in place of a backbone."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import hetrlhf
from hetrlhf.models.descent import seeded
from hetrlhf.models.linear_head import LinearHead
from hetrlhf.models.peers import LoRe
from hetrlhf.models.reward.overfitting import held_out_share, may_overfit
from hetrlhf.models.reward.uncertainty import reward_intervals
from tests import tiny
from tests.planted import model_of, planted, representation_of

WIDTH = 40
HEADS = {
    "projection": lambda: LinearHead(WIDTH, 1, 2, ridge=0.01),
    "lore": lambda: LoRe(WIDTH, 1, ridge=0.01),
}
FEATURES = torch.randn(80, WIDTH, generator=torch.Generator().manual_seed(1))
CANDIDATES = [{"prompt": f"p{at // 4}", "response": f"r{at}"} for at in range(len(FEATURES))]


def fitted(name, coins, checked=True):
    truth, representation, feedback = planted(1, 900, WIDTH)
    if coins:
        feedback = replace(feedback, values=np.random.default_rng(0).integers(2, size=(900, 1)) * 1.0)
    training, held = (feedback.select(own) for own in (np.arange(900) < 600, np.arange(900) >= 600))
    member = torch.zeros(900, dtype=torch.long)
    with seeded(0):
        head = HEADS[name]().replaced(max_steps=60).fit(representation, training, member[:600])
    model = model_of(head, representation, training)
    model.backbone = SimpleNamespace(represent=lambda _: representation_of(FEATURES))
    if checked:
        head.held_out_share = held_out_share(head, representation, held, member[600:])
    return model, FEATURES @ truth[0]


@pytest.mark.parametrize("name", HEADS)
def test_held_out_labels_certify_less_than_the_true_gain_and_nothing_on_coin_flips(name):
    model, rewards = fitted(name, coins=False)
    found = hetrlhf.pessimistic_policy(model, CANDIDATES)
    assert 0 < found.value < (torch.tensor(found.probabilities) - 0.25) @ rewards / 20
    assert hetrlhf.pessimistic_policy(fitted(name, coins=True)[0], CANDIDATES).value == 0


def test_on_coin_flips_every_interval_holds_the_flat_truth():
    head = fitted("projection", coins=True)[0].head
    items = (
        representation_of(FEATURES),
        torch.arange(len(FEATURES)),
        torch.zeros(len(FEATURES), dtype=torch.long),
    )
    low, high = (reward_intervals(head, *items) - head.anchors().detach()).T
    assert (low <= 1e-6).all() and (high >= -1e-6).all()


def test_without_held_out_labels_nothing_is_certified(caplog):
    model, _ = fitted("projection", coins=False, checked=False)
    assert hetrlhf.pessimistic_policy(model, CANDIDATES).value == 0
    assert "Fit it again with validation rows" in caplog.text
    assert not may_overfit(model.with_head(LinearHead(WIDTH, 1)))


def test_a_tuned_backbone_is_checked_on_its_validation_rows(tiny_model, tmp_path):
    """The training labels follow one taste, and the validation labels its opposite."""
    rows = [{"prompt": f"{at}", "chosen": "hike", "rejected": "shop", "split": "train"} for at in range(150)]
    rows += [
        {"prompt": f"v{at}", "chosen": "shop", "rejected": "hike", "split": "validation"} for at in range(9)
    ]
    rows[:20] = [row | {"chosen": "shop", "rejected": "hike"} for row in rows[:20]]
    model = hetrlhf.load(tiny.fit("pooled", tiny_model(), rows, tmp_path, data__batch_size=150).run_dir)
    candidates = [{"prompt": f"{at}", "response": text} for at in range(150) for text in ("hike", "shop")]
    ratio = hetrlhf.confidence_set(model, kind="likelihood_ratio", data=rows)
    for confidence in (None, hetrlhf.confidence_set(model), ratio):
        assert hetrlhf.pessimistic_policy(model, candidates, confidence=confidence).value < 1e-6
    model.head.held_out_share = torch.tensor([1.0, 0.0])  # as if the training labels could vouch for it
    assert hetrlhf.pessimistic_policy(model, candidates).value > 0.01
