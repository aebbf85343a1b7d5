import math

import pytest
import torch

from hetrlhf.analysis.diagnostics import diagnose
from hetrlhf.errors import InputError
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.linear_head import LinearHead
from tests.planted import planted, representation_of


def head_of(weights):
    head = LinearHead(weights.shape[1], len(weights))
    head.own.data = weights
    return head


def test_welfare_by_hand():
    # Two members love the first response and one loves the second; all three like the third.
    rows = [
        {"prompt": "p", "chosen": chosen, "rejected": "bad", "annotator": name}
        for name, chosen in zip("xyz", ["first", "second", "third"], strict=True)
    ]
    feedback = read_feedback(rows)
    features = {"first": [6.0, -4], "second": [-4.0, 6], "third": [1.0, 1], "bad": [-3.0, -3]}
    representation = representation_of(torch.tensor([features[text] for text in feedback.responses]) + 10)
    head = head_of(torch.tensor([[1.0, 0], [1, 0], [0, 1]]))
    cautious, mean = diagnose(head, representation, feedback, alphas=[-math.inf, 0]).welfare
    assert (cautious.average, cautious.worst_off, cautious.worst_per_prompt) == pytest.approx((1, 1, 1))
    assert (mean.average, mean.worst_off) == pytest.approx((8 / 3, -4))


def test_opposed_members_on_standard_normal_features():
    _, representation, feedback = planted(4, 2000, 2)
    found = diagnose(head_of(50 * torch.cat([torch.eye(2), -torch.eye(2)])), representation, feedback)
    # With x standard normal, the better of two gains E|x| / sqrt(2), and a difference has variance 2.
    mean_absolute = math.sqrt(2 / math.pi)
    assert found.diversity == pytest.approx(1, abs=0.05)
    assert (found.concentrability, found.uncovered) == pytest.approx((mean_absolute / 2, 0), abs=0.02)
    assert found.mean_discrepancy == pytest.approx(mean_absolute / 2, abs=0.02)


def test_members_who_agree_and_have_too_few_labels():
    _, representation, feedback = planted(5, 2, 3)
    found = diagnose(head_of(torch.ones(5, 3)), representation, feedback)
    assert (found.diversity, found.max_discrepancy) == pytest.approx((0, 0), abs=1e-6)
    assert (found.concentrability, found.uncovered) == (math.inf, 1)


def test_other_feedback_is_refused():
    with pytest.raises(InputError, match="comparisons or rankings"):
        diagnose(head_of(torch.ones(1, 3)), None, read_feedback([{"prompt": "p", "response": "r"}]))
