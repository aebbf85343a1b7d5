import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score

from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.simulate import TRAITS, Simulation, simulate
from hetrlhf.models.axes_head import AxesHead
from hetrlhf.models.backbone import describe
from hetrlhf.models.clustering import fit_clusters
from hetrlhf.models.head import Representation
from hetrlhf.models.linear_head import LinearHead, within_ball
from hetrlhf.models.pairs import Pairs


def true_features(feedback, rank=4):
    """Scaled so that a head's basis is the traits themselves."""
    traits = [[1.0 if high in text else -1.0 for _, high in TRAITS[:rank]] for text in feedback.responses]
    return describe(feedback, torch.tensor(traits) * math.sqrt(rank))


def solved(feedback, **settings):
    torch.manual_seed(0)
    head = LinearHead(4, len(feedback.annotators), **{"ridge": 0.1} | settings)
    head.fit(true_features(feedback), feedback, torch.from_numpy(feedback.annotator))
    return head


def clustered(source, feedback, count, restarts=8, **settings):
    points = source.weights().detach()[:-1].expand(len(feedback.annotators), -1)
    scorer, prior = source.scorer(true_features(feedback)), (torch.zeros(4), torch.eye(4))
    return fit_clusters(
        source, scorer, Pairs.of(feedback), points, count, prior=prior, restarts=restarts, **settings
    )


def test_the_plain_estimator_matches_scikit_learn():
    feedback = simulate(Simulation(annotators=1, labels=300)).feedback
    head = solved(feedback, ridge=2.0)
    differences = -head.basis(true_features(feedback))[feedback.items].diff(dim=1)[:, 0].numpy()
    reference = LogisticRegression(fit_intercept=False, C=1 / 4, tol=1e-8)
    reference.fit(np.vstack([differences, -differences]), [1] * 300 + [0] * 300)
    np.testing.assert_allclose(head.weights()[0].detach(), reference.coef_[0], atol=2e-3)


@pytest.mark.parametrize(
    ("settings", "scale"), [({}, 1), ({"projection": 2}, 1), ({"link": "probit"}, 1 / 1.7)]
)
def test_planted_heads_are_recovered(settings, scale):
    simulated = simulate(Simulation(annotators=4, clusters=2, labels=2000, noise=1.0))
    head = solved(simulated.feedback, **settings)
    heads = head.all_members(Representation(2 * torch.eye(4), torch.ones(4), torch.arange(4)))
    np.testing.assert_allclose(heads.detach().T, simulated.heads * scale, atol=0.15)


def test_a_planted_head_is_recovered_from_rankings():
    generator = np.random.default_rng(0)
    simulated = simulate(Simulation(annotators=1, labels=400, prompts=1, responses=16))
    texts = simulated.feedback.responses
    rewards = simulated.true_rewards(texts)[:, 0]
    rows = []
    for prompt in range(1500):
        shown = generator.choice(16, generator.integers(2, 6), replace=False)
        # Sorting by reward plus Gumbel noise draws from Plackett-Luce.
        ranks = (-rewards[shown] - generator.gumbel(size=len(shown))).argsort().argsort()
        rows += [
            {"prompt": str(prompt), "response": texts[at], "annotator": "a", "rank": int(rank)}
            for at, rank in zip(shown, ranks, strict=True)
        ]
    np.testing.assert_allclose(
        solved(read_feedback(rows)).weights()[0].detach(), simulated.heads[0], atol=0.1
    )


@given(st.lists(st.floats(-100, 100), min_size=3, max_size=3), st.floats(0.1, 10))
def test_no_head_leaves_the_ball(vector, bound):
    assert within_ball(torch.tensor(vector, dtype=torch.float64), bound).norm() <= bound * (1 + 1e-9)


def test_the_bound_binds_only_when_the_data_wants_more():
    feedback = simulate(Simulation(annotators=2, labels=500)).feedback
    assert solved(feedback, bound=0.5).weights()[:2].norm(dim=-1).tolist() == pytest.approx(
        [0.5, 0.5], abs=1e-2
    )
    torch.testing.assert_close(
        solved(feedback, bound=20).weights(), solved(feedback).weights(), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("soft", [False, True])
def test_planted_clusters_are_recovered(soft):
    simulated = simulate(Simulation(annotators=30, clusters=3, labels=60, noise=1.0))
    feedback = simulated.feedback
    found = clustered(solved(feedback), feedback, 3, soft=soft)
    labels = found.cluster
    assert adjusted_rand_score(simulated.cluster, labels) == 1
    np.testing.assert_allclose(found.head.weights()[labels], simulated.heads, atol=0.3)


@pytest.mark.parametrize("soft", [False, True])
def test_clusters_that_start_alike_end_non_empty_finite_and_right(soft):
    simulated = simulate(Simulation(annotators=12, clusters=2, labels=60))
    feedback = simulated.feedback
    source = LinearHead(4, members=1)  # every cluster is seeded at this one point
    found = clustered(source, feedback, 2, soft=soft, restarts=1)
    assert adjusted_rand_score(simulated.cluster, found.cluster) == 1
    crowded = clustered(source, feedback, 9, soft=soft, restarts=2)
    assert crowded.cluster.unique().tolist() == list(range(9))
    assert crowded.head.weights().isfinite().all()


def test_axes_are_recovered_in_their_own_units_despite_missing_ratings():
    generator = np.random.default_rng(0)
    features = generator.normal(size=(400, 6))
    truth = np.column_stack([50 + 20 * features[:, 0], 3 - features[:, 1]])
    noisy = np.where(
        generator.random(truth.shape) < 0.3, np.nan, truth + generator.normal(size=truth.shape) * [2, 0.1]
    )
    feedback = read_feedback(
        [{"prompt": "p", "response": str(at), "x": x, "y": y} for at, (x, y) in enumerate(noisy)]
    )
    representation, head = describe(feedback, torch.from_numpy(features).float()), AxesHead(6, 2)
    head.take_units(feedback.values)
    head.fit(representation, feedback, None)
    assert (np.abs(head.all_members(representation).detach().numpy() - truth).mean(0) < [0.6, 0.03]).all()
