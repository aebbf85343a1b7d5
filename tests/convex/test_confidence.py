import math
from dataclasses import replace

import cvxpy
import numpy as np
import pytest
import torch
from scipy.stats import chi2
from sklearn.linear_model import LogisticRegression

from hetrlhf.convex import Ellipsoid, HeadLoss, fit_ellipsoid, fit_likelihood_ratio_set, paper_ellipsoid
from hetrlhf.errors import InputError
from tests.convex.problems import comparisons, normal


def cvxpy_lowest(direction, constraints_on):
    head = cvxpy.Variable(len(direction))
    return cvxpy.Problem(cvxpy.Minimize(direction.numpy() @ head), constraints_on(head)).solve(cvxpy.CLARABEL)


def test_the_centre_and_matrix_are_those_of_logistic_regression():
    _, differences, wins = comparisons(200, 4)
    found = fit_ellipsoid(differences, wins, ridge=2)
    fitted = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-10).fit(differences, wins)
    variance = torch.tensor(fitted.predict_proba(differences).prod(1))
    np.testing.assert_allclose(found.centre, fitted.coef_[0], atol=1e-6)
    np.testing.assert_allclose(
        found.matrix(), differences.T * variance @ differences + 2 * torch.eye(4), atol=1e-4
    )
    assert found.radius**2 == pytest.approx(chi2.ppf(0.95, 4) * (1 - 0.7 * 4 / 200))


def test_the_default_set_does_not_depend_on_the_features_units():
    _, differences, wins = comparisons(30, 4)
    direction = normal(4)
    plain, scaled = fit_ellipsoid(differences, wins), fit_ellipsoid(1e4 * differences, wins)
    torch.testing.assert_close(scaled.lowest(1e4 * direction), plain.lowest(direction))


def test_both_sets_cover_the_true_head_as_often_as_they_say():
    hits = []
    for seed in range(200):
        truth, differences, wins = comparisons(400, 5, seed)
        ratio_set = fit_likelihood_ratio_set(HeadLoss.of_comparisons(differences, wins), level=0.8)
        hits.append([fit_ellipsoid(differences, wins, level=0.8).contains(truth), ratio_set.contains(truth)])
    np.testing.assert_allclose(np.mean(hits, 0), 0.8, atol=0.07)


@pytest.mark.parametrize(("rank", "ridge"), [(5, 0), (2, 0), (2, 0.3)])
@pytest.mark.parametrize("bound", [0.9, 1.2, 3, 100])
def test_worst_cases_in_a_ball_match_cvxpy(rank, ridge, bound):
    root, centre = normal(rank, 5), torch.nn.functional.normalize(normal(5), dim=0)
    ellipsoid = Ellipsoid.from_matrix(centre, root.T @ root, 0.8, bound, ridge)
    root = np.vstack([root, math.sqrt(ridge) * np.eye(5)])
    directions = normal(4, 5, seed=1)

    def constraints(head):
        return [cvxpy.norm(root @ (head - centre.numpy())) <= 0.8, cvxpy.norm(head) <= bound]

    expected = [cvxpy_lowest(direction, constraints) for direction in directions]
    np.testing.assert_allclose(ellipsoid.lowest(directions), expected, rtol=1e-6, atol=1e-6)


def test_without_a_ball_an_uncovered_direction_is_worth_minus_infinity():
    ellipsoid = Ellipsoid.from_matrix(torch.tensor([1.0, 1.0]), torch.tensor([4.0, 0.0]).diag(), 3)
    assert ellipsoid.lowest(torch.tensor([[2.0, 0], [2, 0.1], [0, 0]])).tolist() == [-1, -math.inf, 0]


@pytest.mark.parametrize("bound", [None, 1.2])
def test_the_likelihood_ratio_set_matches_cvxpy(bound):
    _, differences, wins = comparisons(80, 3)
    ratio_set = fit_likelihood_ratio_set(HeadLoss.of_comparisons(differences, wins, ridge=0), bound=bound)
    signed = (differences * (1 - 2 * wins[:, None])).numpy()
    head = cvxpy.Variable(3)
    least = cvxpy.Problem(cvxpy.Minimize(cvxpy.sum(cvxpy.logistic(signed @ head)))).solve(cvxpy.CLARABEL)

    def constraints(head):
        likely = cvxpy.sum(cvxpy.logistic(signed @ head)) <= least + chi2.ppf(0.95, 3) / 2
        return [likely, cvxpy.norm(head) <= (bound or 1e3)]

    directions = normal(3, 3, seed=2)
    expected = [cvxpy_lowest(direction, constraints) for direction in directions]
    np.testing.assert_allclose(ratio_set.lowest(directions), expected, atol=1e-5)


def test_a_ball_that_misses_the_set_is_an_error():
    _, differences, wins = comparisons(500, 3)
    loss = HeadLoss.of_comparisons(differences, wins)
    for confidence in fit_ellipsoid(differences, wins), fit_likelihood_ratio_set(loss):
        with pytest.raises(InputError, match="no head in the confidence set"):
            replace(confidence, bound=0.01).lowest(normal(3))


def test_the_papers_radius_by_hand():
    # With R_max = log(3) / 2, xi = 3/4 and kappa = 16/3; with delta = 1/e, log(1/delta) = 1.
    found = paper_ellipsoid(
        torch.eye(2).repeat(8, 1), torch.zeros(2), math.log(3) / 2, 1 - 1 / math.e, 2, ridge=0.5
    )
    assert found.radius**2 == pytest.approx(16 * (2 * (16 / 3) ** 2 + 2 + 1) / 16 + 0.5 * 4)
    np.testing.assert_allclose(found.matrix(), np.eye(2) / 2)


@pytest.mark.parametrize(
    ("wins", "level", "message"),
    [([1.0], 0.9, "shapes"), ([1.0, -1.0], 0.9, "between"), ([1.0, 0.0], 95, "level")],
)
def test_bad_input_is_named(wins, level, message):
    with pytest.raises(InputError, match=message):
        fit_ellipsoid(torch.eye(2), torch.tensor(wins), level)
