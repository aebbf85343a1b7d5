import math

import pytest
import torch

from hetrlhf.functional import comparison_loss, concentrability, diversity, label_discrepancy


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64)


def unit_circle():
    angles = torch.linspace(0, 2 * math.pi, 4000, dtype=torch.float64)
    return torch.stack([angles.cos(), angles.sin()], -1)


def test_diversity_by_hand():
    assert diversity(torch.eye(3)) == pytest.approx(1)
    assert diversity(torch.tensor([[3.0, 0.0], [0.0, 1.0]])) == pytest.approx(1 / 5)
    assert diversity(torch.eye(3)[:2]) == 0


def test_whitened_diversity_ignores_the_basis():
    heads, change = normal(10, 3), normal(3, 3)
    assert diversity(heads @ change.inverse().T, change.T @ change) == pytest.approx(float(diversity(heads)))


def test_concentrability_is_the_supremum_of_definition_3_1():
    differences, shift, errors = normal(50, 2), normal(2), unit_circle()
    ratios = errors @ shift / (errors @ differences.T).square().mean(-1).sqrt()
    found = concentrability(shift, differences.T @ differences / 50)
    assert found == pytest.approx(float(ratios.max()), rel=1e-5)


def test_concentrability_is_infinite_only_outside_the_compared_span():
    found = concentrability(torch.tensor([[1.0, 0.0], [1.0, 0.1]]), torch.tensor([4.0, 0.0]).diag())
    assert found.tolist() == [0.5, math.inf]


def test_discrepancy_is_the_maximum_of_definition_3_3():
    differences = normal(50, 2)
    first, second = (normal(2, 2) @ differences.T).sigmoid()
    margins = 3 * unit_circle() @ differences.T
    gaps = (comparison_loss(margins, first) - comparison_loss(margins, second)).mean(-1)
    assert label_discrepancy(differences, first, second, 3) == pytest.approx(
        float(gaps.abs().max()), rel=1e-5
    )
