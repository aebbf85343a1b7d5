import math

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import accuracy_score, log_loss

from hetrlhf.metrics.comparisons import ComparisonMetrics, accuracy_interval
from hetrlhf.metrics.ratings import RatingMetrics


def test_uneven_batches_match_scikit_learn():
    torch.manual_seed(0)
    probability, annotator = torch.rand(101), torch.randint(3, (101,))
    win = probability.bernoulli()
    metric = ComparisonMetrics(["a", "b", "c"], 101)
    for part in torch.arange(101).split([7, 90, 4]):
        metric.update(probability[part], win[part], annotator[part], part)
    results = metric.compute()
    each = [accuracy_score(win[annotator == who], probability[annotator == who] > 0.5) for who in range(3)]
    assert results["accuracy"] == pytest.approx(accuracy_score(win, probability > 0.5))
    assert results["log_loss"] == pytest.approx(log_loss(win, probability.double()))
    assert [results["annotators"][name]["accuracy"] for name in "abc"] == pytest.approx(each)
    assert results["worst_accuracy"] == pytest.approx(min(each))


def test_calibration_and_ties_by_hand():
    metric, zeros = ComparisonMetrics(["a"], 1), torch.zeros(4, dtype=torch.long)
    metric.update(torch.tensor([0.92, 0.08, 0.92, 0.62]), torch.tensor([1, 0, 0, 0.5]), zeros, zeros)
    results = metric.compute()
    assert results["accuracy"] == 2.5 / 4
    assert results["calibration_error"] == pytest.approx((3 * 0.92 - 2 + 0.12) / 4)


def test_the_interval_is_wilsons_and_covers_when_annotators_differ():
    wilson = stats.binomtest(70, 100).proportion_ci(method="wilson")
    assert accuracy_interval(torch.tensor([[100.0, 70.0]])) == pytest.approx(list(wilson))
    generator = np.random.default_rng(0)
    correct = torch.from_numpy(generator.binomial(60, generator.uniform(0.45, 0.95, (300, 12)))).double()
    intervals = [accuracy_interval(torch.stack([torch.full((12,), 60.0), row], 1)) for row in correct]
    assert 0.92 < np.mean([low < 0.7 < high for low, high in intervals]) < 0.99


def test_rating_metrics_skip_missing_ratings():
    metric = RatingMetrics(["x"])
    metric.update(torch.tensor([[1.0], [2], [9], [4]]), torch.tensor([[2.0], [2], [math.nan], [7]]))
    expected = {
        "ratings": 3,
        "rmse": math.sqrt(10 / 3),
        "r_squared": 1 - 10 / 3 / np.var([2, 2, 7]),
        "correlation": stats.pearsonr([1, 2, 4], [2, 2, 7])[0],
    }
    assert metric.compute()["axes"]["x"] == pytest.approx(expected)
