"""Novelty and what pessimism takes for it, on texts whose embeddings are points on a circle."""

import math
from statistics import NormalDist

import pytest
import torch

from hetrlhf.feedback.read import read_feedback
from hetrlhf.models import judged
from hetrlhf.models.linear_head import LinearHead
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward.doubt import Doubt
from tests.planted import model_of

JUDGED = [0, 10, 20, 30]
VOTES = read_feedback(
    [
        {"prompt": "p", "chosen": chosen, "rejected": rejected, "annotator": name}
        for name in "xy"
        for chosen, rejected in ("ab", "cd")
    ]
)


def at(degrees, length=99.0):
    angles = torch.tensor(degrees).deg2rad()
    features = torch.stack([angles.cos(), angles.sin()], 1)
    return Representation(features, torch.full_like(angles, length), torch.tensor(degrees) + int(length))


def chord(degrees):
    return 2 * math.sin(math.radians(degrees) / 2)


def test_novelty_is_distance_in_units_of_the_judged_texts_own():
    texts = judged.JudgedTexts.of(at(JUDGED), VOTES)
    expected = [0, chord(5) / chord(10), 1, (chord(60) / chord(10)) ** 2]
    assert texts.novelty(at([20, 15, 40, 90])).tolist() == pytest.approx(expected, rel=1e-3)
    assert texts.novelty(at([20], length=224.0)).item() == pytest.approx(2, abs=1e-2)  # 1.5 times, twice


def test_a_judged_text_that_is_no_landmark_is_still_known(monkeypatch):
    monkeypatch.setattr(judged, "_LANDMARKS", 2)
    assert not judged.JudgedTexts.of(at(JUDGED), VOTES).novelty(at(JUDGED)).any()


def test_an_unjudged_text_is_no_consensus_between_two_camps():
    head = LinearHead(2, 2)
    side = torch.tensor([-math.sin(math.radians(15)), math.cos(math.radians(15))]) * 2**0.5
    head.own.data = torch.stack([side, -0.5 * side])  # the reward is sin(angle - 15), or minus half of that
    model, opposite = model_of(head, at(JUDGED), VOTES), at([195])
    spread = torch.tensor([-15.0, -5, 5, 15]).deg2rad().sin().std(correction=0).item()
    taken = NormalDist().inv_cdf(0.95) * (chord(165) / chord(10)) ** 2 * spread
    # The flatter member's spread is raised to the two's root mean square.
    expected = [taken, taken * math.sqrt((1 + 0.25) / 2)]
    assert Doubt.of(head, opposite, 0.9).all_members()[0].tolist() == pytest.approx(expected, rel=1e-3)
    means, limits = (model.aggregated(-math.inf, pessimism=own) for own in (0, None))
    assert means(opposite) > means(at(JUDGED)).max() and limits(opposite) < limits(at(JUDGED)).min()
    torch.testing.assert_close(limits(at(JUDGED)), means(at(JUDGED)))
