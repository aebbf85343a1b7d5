"""A run's anchors, sets and intervals, on planted features in place of a backbone."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from hetrlhf.convex import fit_ellipsoid, pessimistic_policy
from hetrlhf.errors import InputError
from hetrlhf.models import laplace
from hetrlhf.models.axes_head import AxesHead
from hetrlhf.models.bayesian import fit_bayesian_head
from hetrlhf.models.head import POPULATION
from hetrlhf.models.linear_head import LinearHead
from hetrlhf.models.reward import RewardModel
from hetrlhf.models.reward.uncertainty import member_ellipsoid, reward_intervals
from tests.planted import model_of, planted, representation_of

MEMBERS = 60


@pytest.fixture(scope="module")
def population():
    return planted(MEMBERS, 200, 4)


def solved(truth, representation, feedback):
    head = LinearHead(truth.shape[1], len(truth), ridge=0.1)
    head.fit(representation, feedback, torch.from_numpy(feedback.annotator))
    return head


def interval_coverage(model, truth, level):
    fresh = torch.randn(len(truth) * 20, truth.shape[1], generator=torch.Generator().manual_seed(9))
    member = torch.arange(len(truth)).repeat(20)
    low, high = reward_intervals(
        model.head, representation_of(fresh), torch.arange(len(fresh)), member, level
    ).T
    true = (fresh * truth[member]).sum(-1) + model.anchors().detach()[member]  # training features average 0
    return float(((low <= true) & (true <= high)).float().mean())


def test_the_stored_set_is_the_one_fitted_from_the_comparisons(population):
    _, representation, feedback = population
    feedback = feedback.select(np.arange(len(feedback)) % 200 >= 3 * feedback.annotator)  # uneven counts
    model = model_of(LinearHead(4, MEMBERS), representation, feedback)
    own = feedback.select(feedback.annotator == 7)
    basis = model.head.basis(representation)
    wins = torch.from_numpy(own.values[:, 0])
    expected = fit_ellipsoid(
        basis[own.items[:, 0]] - basis[own.items[:, 1]], wins, ridge=float(model.head.laplace.ridge[7])
    )
    found = member_ellipsoid(model.head, 7, 0.95)
    torch.testing.assert_close(found.matrix(), expected.matrix(), atol=2, rtol=0.1)
    assert expected.distance(found.centre) < 0.05
    assert found.radius == pytest.approx(expected.radius, rel=1e-4)


@pytest.mark.parametrize("progress", [1, 0.3, 3])
def test_sets_and_intervals_cover_the_truth_even_when_training_misses_the_optimum(population, progress):
    truth, representation, feedback = population
    head = solved(*population)
    head.own.data *= progress
    model = model_of(head, representation, feedback)
    held = [member_ellipsoid(model.head, member, 0.8).contains(truth[member]) for member in range(MEMBERS)]
    assert 0.68 < np.mean(held) < 0.95
    assert 0.74 < interval_coverage(model, truth, 0.8) < 0.93


def test_a_bayesian_heads_intervals_cover_the_truth_and_its_policy_keeps_its_promise():
    truth, representation, feedback = planted(3, 600, 4)
    model = model_of(fit_bayesian_head(representation, feedback), representation, feedback)
    assert interval_coverage(model, truth, 0.95) > 0.85
    fresh = torch.randn(400, 4, generator=torch.Generator().manual_seed(1))
    features = model.head.basis(representation_of(fresh)).view(100, 4, -1)
    found = pessimistic_policy(member_ellipsoid(model.head, 0, 0.95), features)
    rewards = (fresh @ truth[0]).view(100, 4)
    assert 0 < found.value < ((found.policy - 0.25) * rewards).sum(-1).mean()


@pytest.mark.parametrize("labels", [10, 200])
def test_a_storage_budget_only_widens_intervals(labels, monkeypatch):
    truth, representation, feedback = planted(2, labels, 16)
    head = solved(truth, representation, feedback)
    item, member = torch.arange(20), torch.zeros(20, dtype=torch.long)
    whole = reward_intervals(model_of(head, representation, feedback).head, representation, item, member)
    monkeypatch.setattr(laplace, "_STORED_FLOATS", 2 * 3 * 16)
    model = model_of(head, representation, feedback)
    cut = reward_intervals(model.head, representation, item, member)
    assert model.head.laplace.axes.shape == (2, 3, 16)
    assert (cut[:, 0] <= whole[:, 0] + 1e-4).all() and (cut[:, 1] >= whole[:, 1] - 1e-4).all()
    assert cut.diff().mean() > whole.diff().mean()


def test_added_members_get_a_summary_and_the_others_keep_theirs():
    truth, representation, feedback = planted(3, 50, 4)
    whole = model_of(solved(truth, representation, feedback), representation, feedback)
    first = model_of(
        LinearHead(4, 2),
        representation,
        replace(feedback.select(feedback.annotator < 2), annotators=feedback.annotators[:2]),
    )
    with pytest.raises(InputError, match="no summary"):
        member_ellipsoid(LinearHead(4, 2), 1, 0.95)
    theirs = feedback.select(feedback.annotator == 2)
    prior = torch.zeros(4), torch.eye(4)
    grown = first.head.add_members(representation[theirs.mentioned_items()], theirs.compact(), prior).laplace
    assert torch.equal(grown.centres[:2], first.head.laplace.centres)
    torch.testing.assert_close(grown.values[2], whole.head.laplace.values[2], rtol=0.05, atol=0)
    torch.testing.assert_close(grown.centres[2], whole.head.laplace.centres[2], rtol=0, atol=0.03)


def test_a_member_with_too_many_pairs_to_hold_gets_the_same_posterior(population, monkeypatch):
    _, representation, feedback = population
    head = LinearHead(4, MEMBERS)
    held = model_of(head, representation, feedback).head.laplace
    monkeypatch.setattr("hetrlhf.models.newton._HELD_FLOATS", 1000)
    streamed = model_of(head, representation, feedback).head.laplace
    torch.testing.assert_close(streamed.centres, held.centres)
    torch.testing.assert_close(streamed.values, held.values)


def rated_axes():
    """Two axes: the first rated 3 + 2 x_0, the second 50 - 5 x_1, with noise."""
    _, representation, feedback = planted(1, 300, 4)
    features = representation.features[:300] / 2
    noise = torch.randn(300, 2, generator=torch.Generator().manual_seed(3))
    ratings = (torch.tensor([3, 50]) + features[:, :2] * torch.tensor([2, -5]) + noise).double().numpy()
    ratings[::5, 1] = math.nan
    feedback = replace(
        feedback, kind="ratings", items=np.arange(300)[:, None], values=ratings, axes=["a", "b"]
    )
    head = AxesHead(4, 2)
    head.take_units(ratings)
    head.fit(representation, feedback, None)
    model = RewardModel(None, head, "axis", ["a", "b"], {})
    model.summarise(representation, feedback)
    return model, representation, feedback


def test_an_axis_has_the_interval_of_least_squares_with_its_whole_variance_as_noise():
    model, representation, feedback = rated_axes()
    features = representation.features[:300].double() / 2
    features -= features.mean(0)
    error = (features[:5] @ (features.T @ features).inverse() * features[:5]).sum(-1) * feedback.values[
        :, 0
    ].var()
    first, second, mean = (
        reward_intervals(model.head, representation, torch.arange(5), torch.full((5,), member))
        for member in (0, 1, POPULATION)
    )
    np.testing.assert_allclose(first.diff()[:, 0] / 2, 1.96 * error.sqrt(), rtol=0.02)
    torch.testing.assert_close(mean, (first + second) / 2)


@pytest.mark.parametrize("alpha", [-math.inf, -1, 0, 2])
def test_adding_a_constant_to_one_head_changes_no_aggregate(alpha):
    model, representation, _ = rated_axes()
    before = model.aggregated(alpha)(representation), model.aggregated(alpha, anchored=False)(representation)
    model.head.centre[0] += 100
    torch.testing.assert_close(model.aggregated(alpha)(representation), before[0])
    assert (model.aggregated(alpha, anchored=False)(representation) - before[1]).abs().min() > 10


def test_clusters_count_by_their_annotators(population):
    _, representation, _ = population
    model = RewardModel(None, LinearHead(4, 3), "cluster", ["0", "1", "2"], {"x": 0, "y": 0, "z": 1})
    rewards = model.head.all_members(representation)
    mean, least = (model.aggregated(alpha, anchored=False)(representation) for alpha in (0, -math.inf))
    torch.testing.assert_close(mean, rewards[:, [0, 0, 1]].mean(-1))
    torch.testing.assert_close(least, rewards[:, :2].amin(-1))
    assert (model.member_index("z"), model.member_index("2")) == (1, 2)
