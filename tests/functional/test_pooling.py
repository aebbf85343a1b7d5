import math

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hetrlhf.errors import InputError
from hetrlhf.functional import aggregate_rewards, divergence, log_divergence, pool_opinions, pool_rewards
from tests import exact


@pytest.mark.parametrize("case", exact.reference_cases("pool_opinions"))
def test_reference_pools(case):
    opinions, alpha = torch.tensor(case["P"], dtype=torch.float64), float(case["alpha"])
    if case["expected"] == "error":
        with pytest.raises(InputError, match="vetoed"):
            pool_opinions(opinions, alpha)
    else:
        np.testing.assert_allclose(pool_opinions(opinions, alpha), case["expected"], rtol=1e-9)


@pytest.mark.parametrize("case", exact.reference_cases("divergence"))
def test_reference_divergences(case):
    p, q = torch.tensor([case["p"], case["q"]], dtype=torch.float64)
    np.testing.assert_allclose(divergence(p, q, case["alpha"]), float(case["expected"]), rtol=1e-9)
    np.testing.assert_allclose(log_divergence(p, q, case["alpha"]), float(case["expected_log"]), atol=1e-9)


@pytest.mark.parametrize("alpha", exact.ALPHAS)
def test_pools_and_divergences_match_high_precision(alpha):
    generator = np.random.default_rng(2)
    for _ in range(25):
        profile = exact.random_profile(generator, 4, 3)
        opinions = torch.tensor(profile)
        with mpmath.workdps(60):
            expected = float(mpmath.log(exact.divergence(*profile[:2], alpha)))
            np.testing.assert_allclose(log_divergence(*opinions[:2], alpha), expected, rtol=0, atol=1e-9)
            if not exact.all_vetoed(profile, alpha):
                expected = exact.floats(exact.pool(profile, alpha))
                np.testing.assert_allclose(pool_opinions(opinions, alpha), expected, rtol=1e-9, atol=1e-300)


@pytest.mark.parametrize("alpha", [-math.inf, *exact.ALPHAS, math.inf])
def test_float32_pools_have_finite_gradients_with_zeros(alpha):
    opinions = torch.tensor([[0.5, 0.5, 0, 0], [1e-20, 0.3, 0.7, 0], [0.6, 0.1, 0.3, 0]], requires_grad=True)
    pooled = pool_opinions(opinions, alpha)
    (pooled * torch.arange(4)).sum().backward()
    assert pooled.sum().item() == pytest.approx(1) and opinions.grad.isfinite().all()


@pytest.mark.parametrize("alpha", [-3, 0, 0.5, 1, 3])
def test_divergence_gradients_match_finite_differences(alpha):
    p = torch.tensor([[0.2, 0.3, 0.5], [0.2, 0.3, 0.5], [0.2, 0.3, 0.5]], dtype=torch.float64)
    q = torch.tensor([[0.2, 0.3, 0.5], [0.2001, 0.2999, 0.5], [0.7, 0.1, 0.2]], dtype=torch.float64)
    assert torch.autograd.gradcheck(divergence, (p.requires_grad_(), q.requires_grad_(), alpha))


@pytest.mark.parametrize("alpha", [-math.inf, -1, 0, 0.5, 2])
def test_a_weight_counts_as_that_many_members_and_no_weight_has_no_veto(alpha):
    opinions = torch.tensor([[0.2, 0.8], [0.7, 0.3], [1.0, 0.0]])
    weighted = pool_opinions(opinions, alpha, torch.tensor([2, 1, 0]))
    torch.testing.assert_close(weighted, pool_opinions(opinions[[0, 0, 1]], alpha))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(arrays(float, (3, 4), elements=st.floats(-20, 20)), st.floats(allow_nan=False) | st.floats(-3, 3))
def test_theorem_4_2_with_normalised_rewards(rewards, alpha):
    rewards = torch.tensor(rewards)
    expected = aggregate_rewards(rewards.log_softmax(-1).T, alpha).softmax(-1)
    torch.testing.assert_close(pool_opinions(rewards.softmax(-1), alpha), expected)
    torch.testing.assert_close(pool_rewards(rewards, alpha), expected)


def test_theorem_4_2_fails_as_printed():
    rewards = torch.tensor([[0.0, 5.0], [1.0, 0.0]])  # they share a lower bound, as the paper asks
    assert (pool_rewards(rewards, -2) - aggregate_rewards(rewards.T, -2).softmax(-1)).abs().max() > 0.4


@pytest.mark.parametrize("opinions", [[0.5, 0.5], [[1.5, -0.5]], [[0.0, 0.0]], [[math.nan, 1.0]]])
def test_what_is_no_profile_is_refused(opinions):
    with pytest.raises(InputError, match="opinions must"):
        pool_opinions(torch.tensor(opinions), 1)


@pytest.mark.parametrize("alpha", [alpha for alpha in exact.ALPHAS if abs(alpha) < 100])
def test_float32_divergences_have_finite_gradients_with_zeros_and_ties(alpha):
    p = torch.tensor([[0.5, 0.5, 0], [0.2, 0.3, 0.5], [0.5, 0.5, 0]], requires_grad=True)
    q = torch.tensor([[0.4, 0.6, 0], [0.2, 0.3, 0.5], [0.2, 0.3, 0.5]], requires_grad=True)
    found = divergence(p, q, alpha)
    found[found.isfinite()].sum().backward()
    assert found.isfinite().tolist() == [True, True, alpha > 0]
    assert p.grad[:2].isfinite().all() and q.grad[:2].isfinite().all()
    assert alpha <= 0 or (p.grad.isfinite().all() and q.grad.isfinite().all())
