import math
from dataclasses import replace

import cvxpy
import numpy as np
import pytest
import torch

from hetrlhf.convex import (
    Ellipsoid,
    HeadLoss,
    aggregated_pessimistic_policy,
    aggregated_pessimistic_value,
    fit_ellipsoid,
    fit_likelihood_ratio_set,
    pessimistic_policy,
    pessimistic_value,
)
from hetrlhf.errors import InputError
from hetrlhf.functional import aggregate_rewards
from tests.convex.problems import comparisons, normal

FEATURES = normal(6, 4, 3, seed=5)
REFERENCE = normal(6, 4, seed=6).softmax(-1)
CENTRED = FEATURES - REFERENCE[:, None] @ FEATURES


def member_sets(labels=150):
    return [fit_ellipsoid(*comparisons(labels, 3, seed)[1:]) for seed in (0, 3, 4)]


def cvxpy_minimax(constraints_on, beta):
    """The other order of play: the head moves first, and the policy replies."""
    head = cvxpy.Variable(3)
    replies = [
        beta * cvxpy.log_sum_exp(own @ head / beta + np.log(base)) if beta else cvxpy.max(own @ head)
        for own, base in zip(CENTRED.numpy(), REFERENCE.numpy(), strict=True)
    ]
    return cvxpy.Problem(cvxpy.Minimize(sum(replies) / len(replies)), constraints_on(head)).solve(
        cvxpy.CLARABEL
    )


@pytest.mark.parametrize("beta", [0, 0.01, 1])
@pytest.mark.parametrize(("labels", "bound"), [(60, None), (60, 1.2), (1000, None)])
def test_the_policy_for_an_ellipsoid_matches_both_cvxpy_programmes(labels, bound, beta):
    ellipsoid = fit_ellipsoid(*comparisons(labels, 3)[1:], bound=bound)
    root = torch.linalg.cholesky(ellipsoid.matrix()).T.numpy()

    def constraints(head):
        near = cvxpy.norm(root @ (head - ellipsoid.centre.numpy())) <= ellipsoid.radius
        return [near, cvxpy.norm(head) <= (bound or 100)]

    found = pessimistic_policy(ellipsoid, FEATURES, REFERENCE, beta)
    direct = aggregated_pessimistic_policy([ellipsoid], FEATURES, 0, REFERENCE, beta)
    assert found.value > 0.01
    assert found.value == pytest.approx(cvxpy_minimax(constraints, beta), abs=3e-6)
    assert found.value == pytest.approx(direct.value, abs=3e-6)


@pytest.mark.parametrize("beta", [0, 0.5])
def test_the_policy_for_a_likelihood_ratio_set_matches_cvxpy(beta):
    _, differences, wins = comparisons(60, 3)
    ratio_set = fit_likelihood_ratio_set(HeadLoss.of_comparisons(differences, wins, ridge=0))
    signed = (differences * (1 - 2 * wins[:, None])).numpy()
    most = np.logaddexp(0, signed @ ratio_set.centre.numpy()).sum() + ratio_set.budget
    expected = cvxpy_minimax(lambda head: [cvxpy.sum(cvxpy.logistic(signed @ head)) <= most], beta)
    assert pessimistic_policy(ratio_set, FEATURES, REFERENCE, beta).value == pytest.approx(expected, abs=1e-5)


def test_hedging_beats_either_sure_choice():
    # Two candidates gain 1 on a known feature, and lean opposite ways on an unknown one.
    ellipsoid = Ellipsoid.from_matrix(torch.tensor([1.0, 0.2]), torch.tensor([100.0, 0.25]).diag(), 1)
    features, reference = torch.tensor([[[0.0, 0.0], [1, 1], [1, -1]]]), torch.tensor([[1.0, 0, 0]])
    found = pessimistic_policy(ellipsoid, features, reference)
    greedy = pessimistic_policy(replace(ellipsoid, radius=0), features, reference)
    np.testing.assert_allclose(found.policy, [[0, 0.5025, 0.4975]], atol=1e-4)
    assert found.value == pytest.approx(1 - 0.1 * math.sqrt(1 - 0.1**2), abs=1e-5)
    assert greedy.policy.tolist() == [[0, 1, 0]]
    assert pessimistic_value(ellipsoid, features, greedy.policy, reference) == pytest.approx(
        1.2 - math.sqrt(4.01)
    )


@pytest.mark.parametrize("features", [FEATURES, FEATURES * torch.tensor([1, 1, 0])])
@pytest.mark.parametrize("beta", [0, 0.1])
def test_labels_that_settle_nothing_relevant_leave_the_reference(features, beta):
    ellipsoid = Ellipsoid.from_matrix(
        torch.tensor([0.3, 0.3, 5 * float(features[0, 0, 2] == 0)]), torch.eye(3), 1
    )
    found = pessimistic_policy(ellipsoid, features, REFERENCE, beta)
    assert found.value == pytest.approx(0, abs=1e-9)
    torch.testing.assert_close(found.policy, REFERENCE)


def test_a_singular_set_needs_its_ball():
    flat = Ellipsoid.from_matrix(torch.tensor([1.0, 1, 0]), torch.tensor([9.0, 9, 0]).diag(), 1)
    with pytest.raises(InputError, match="unbounded"):
        pessimistic_policy(flat, FEATURES)
    bounded = replace(flat, bound=2)
    direct = aggregated_pessimistic_policy([bounded], FEATURES, -2)  # one member: alpha is moot
    assert pessimistic_policy(bounded, FEATURES).value == pytest.approx(direct.value, abs=3e-6)


def searched_worst_case(sets, policy, alpha):
    """The lowest true gain that gradient descent finds on the sets' surfaces: an upper bound on the worst."""
    centres = torch.stack([each.centre for each in sets])
    maps = torch.stack([each.radius * torch.linalg.cholesky(each.matrix()).inverse() for each in sets])
    directions = normal(32, len(sets), 1, 3).requires_grad_()
    optimiser = torch.optim.Rprop([directions], 0.1)
    for _ in range(60):
        heads = centres + (torch.nn.functional.normalize(directions, dim=-1) @ maps)[..., 0, :]
        rewards = aggregate_rewards(CENTRED.flatten(0, 1) @ heads.mT, alpha)
        gains = rewards @ (policy - REFERENCE).flatten() / len(policy)
        optimiser.zero_grad()
        gains.sum().backward()
        optimiser.step()
    return gains.min().item()


@pytest.mark.parametrize(
    ("alpha", "slack"), [(-math.inf, 0.5), (-5, 0.5), (-0.5, 0.06), (0, 1e-4), (0.5, 0.06), (math.inf, 0.5)]
)
def test_the_aggregated_bound_holds_is_close_and_is_maximised(alpha, slack):
    sets = member_sets(1000)
    found = aggregated_pessimistic_policy(sets, FEATURES, alpha, REFERENCE)
    assert 0 < found.value <= (worst := searched_worst_case(sets, found.policy, alpha)) + 1e-9
    assert worst - found.value < slack
    for other in normal(20, 6, 4).mul(3).softmax(-1):
        nearby = torch.lerp(found.policy, other, 0.05)
        assert aggregated_pessimistic_value(sets, FEATURES, nearby, alpha, REFERENCE) < found.value


@pytest.mark.parametrize("alpha", [-math.inf, -1, 2])
def test_with_no_uncertainty_the_aggregated_policy_is_the_kl_optimum(alpha):
    sets, weights = [replace(each, radius=0) for each in member_sets()], torch.tensor([1.0, 3, 0])
    reference = REFERENCE * torch.tensor([1, 1, 1, 0])
    reference = reference / reference.sum(-1, keepdim=True)
    rewards = (FEATURES - reference[:, None] @ FEATURES) @ torch.stack([each.centre for each in sets]).T
    expected = (reference.log() + aggregate_rewards(rewards, alpha, weights) / 0.7).softmax(-1)
    found = aggregated_pessimistic_policy(sets, FEATURES, alpha, reference, 0.7, weights)
    np.testing.assert_allclose(found.policy, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((FEATURES[..., :2],), "features must"),
        ((FEATURES, REFERENCE[:2]), "reference must"),
        ((FEATURES, None, -1), "beta"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        pessimistic_policy(member_sets()[0], *arguments)
