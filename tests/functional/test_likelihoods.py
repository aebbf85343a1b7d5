import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hetrlhf.functional.assignment import fill_empty_clusters, hard_assignment, soft_assignment
from hetrlhf.functional.likelihoods import comparison_loss, ranking_loss, rating_loss

SCORES = st.lists(st.floats(-20, 20), min_size=2, max_size=4).map(
    lambda s: torch.tensor(s, dtype=torch.float64)
)
NAN = math.nan


def test_comparison_loss_by_hand():
    losses = comparison_loss(torch.full((3,), math.log(3)), torch.tensor([1, 0, 0.5]))
    assert losses.tolist() == pytest.approx([-math.log(0.75), -math.log(0.25), -math.log(0.75 * 0.25) / 2])


@given(st.floats(-30, 30))
def test_probit_matches_scipy(margin):
    loss = comparison_loss(torch.tensor(margin, dtype=torch.float64), torch.tensor(1.0), "probit")
    assert float(loss) == pytest.approx(-stats.norm.logcdf(margin))


def test_ranking_loss_by_hand_with_padding():
    scores = torch.tensor([2.0, 5.0, 99.0, 3.0]).log()
    loss = ranking_loss(scores, torch.tensor([3, 1, NAN, 2]))
    assert float(loss) == pytest.approx(-math.log(5 / 10 * 3 / 5))


@given(SCORES)
def test_the_probabilities_of_all_orders_sum_to_one(scores):
    orders = torch.tensor(list(itertools.permutations(range(len(scores))))).double()
    assert float((-ranking_loss(scores, orders)).exp().sum()) == pytest.approx(1)


@given(SCORES, st.sampled_from([([1, 2], 1.0), ([2, 1], 0.0), ([1, 1], 0.5)]))
def test_a_ranking_of_two_is_a_comparison(scores, case):
    ranks, win = case
    expected = comparison_loss(scores[0] - scores[1], torch.tensor(win))
    padded = ranking_loss(scores, torch.tensor(ranks + [NAN] * (len(scores) - 2)).double())
    assert float(padded) == pytest.approx(float(expected), abs=1e-12)


def test_missing_ratings_and_padding_get_no_gradient():
    scores = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    loss = rating_loss(scores, torch.tensor([2, NAN, 6]))
    assert loss.item() == (1 + 9) / 2
    assert torch.autograd.grad(loss, scores)[0].tolist() == [-1, 0, -3]
    gradient = torch.autograd.grad(ranking_loss(scores, torch.tensor([1, NAN, 2])), scores)[0]
    assert gradient.tolist() == pytest.approx([-1 / (1 + math.exp(-2)), 0, 1 / (1 + math.exp(-2))])


def test_assignments_by_hand():
    fit = torch.tensor([[0.2, 0.6], [0.3, 0.1]]).log()
    assert hard_assignment(fit).tolist() == [[0, 1], [1, 0]]
    assert soft_assignment(fit, torch.tensor([0.75, 0.25]))[:, 0].tolist() == pytest.approx([0.5, 0.9])


def test_an_empty_cluster_takes_the_worst_fitted_annotator_who_can_be_spared():
    assignment = torch.eye(3)[[0, 0, 0, 1]]
    filled = fill_empty_clusters(assignment, misfit=torch.tensor([1.0, 3.0, 2.0, 9.0]))
    assert filled.argmax(-1).tolist() == [0, 2, 0, 1]
