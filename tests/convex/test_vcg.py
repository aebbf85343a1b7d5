import cvxpy
import mpmath
import numpy as np
import pytest
import torch

from hetrlhf.convex import (
    SolverError,
    best_misreport,
    log_vcg_costs,
    reward_vcg_costs,
    solve_mechanism,
    vcg_costs,
)
from hetrlhf.errors import InputError
from hetrlhf.functional import pool_opinions
from tests import exact

PROFILE = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.25, 0.25, 0.5]], dtype=torch.float64)
SECTION_5 = torch.tensor([[0.2, 0.8], [0.2, 0.8], [0.6, 0.4]], dtype=torch.float64)


@pytest.mark.parametrize("case", exact.reference_cases("vcg_costs"))
def test_reference_values(case):
    opinions, alpha = torch.tensor(case["P"], dtype=torch.float64), float(case["alpha"])
    if case["expected"] == "error":
        with pytest.raises(InputError, match="infinite alpha"):
            vcg_costs(opinions, alpha)
        return
    np.testing.assert_allclose(vcg_costs(opinions, alpha), exact.floats(case["expected"]), rtol=1e-9)
    np.testing.assert_allclose(log_vcg_costs(opinions, alpha), exact.floats(case["expected_log"]), atol=1e-9)


@pytest.mark.parametrize("alpha", exact.ALPHAS)
def test_costs_match_the_definition_in_high_precision(alpha):
    generator = np.random.default_rng(exact.ALPHAS.index(alpha))
    checked = 0
    while checked < 8:
        profile = exact.random_profile(generator, generator.integers(2, 6), generator.integers(2, 5))
        digits = exact.digits_for_costs(profile, alpha)
        if exact.all_vetoed(profile, alpha) or digits > 2500:
            continue
        checked += 1
        with mpmath.workdps(digits):
            noise = mpmath.mpf(10) ** (30 - digits)
            logs = [mpmath.log(cost) if cost > noise else -mpmath.inf for cost in exact.costs(profile, alpha)]
        expected, found = exact.floats(logs), log_vcg_costs(torch.tensor(profile), alpha).numpy()
        zero = np.isinf(expected)
        np.testing.assert_allclose(found[~zero], expected[~zero], rtol=0, atol=1e-9)
        assert (found[zero] < np.log(1e-25)).all()


def test_a_veto_is_priced_in_full_though_its_member_moves_nothing_else():
    profile = np.array([[0.05, 0.95], [0.9, 0.1], [1.0, 0.0]])
    with mpmath.workdps(200):
        *_, expected = exact.costs(profile, -30)
    assert vcg_costs(torch.tensor(profile), -30)[2] == pytest.approx(float(expected), rel=1e-9)


@pytest.mark.parametrize("alpha", exact.ALPHAS)
def test_float32_costs_and_gradients_are_finite_where_they_fit(alpha):
    generator = np.random.default_rng(0)
    profiles = [exact.random_profile(generator, 4, 3) for _ in range(40)]
    profiles = np.array([profile for profile in profiles if not exact.all_vetoed(profile, alpha)])
    fit = log_vcg_costs(torch.tensor(profiles), alpha).amax(-1) < 30
    opinions = torch.tensor(profiles, dtype=torch.float32)[fit].requires_grad_()
    costs = vcg_costs(opinions, alpha)
    costs.sum().backward()
    assert len(costs) > 3 and costs.dtype == torch.float32
    assert costs.isfinite().all() and opinions.grad.isfinite().all()


@pytest.mark.parametrize("alpha", [-3, 0, 1e-3, 0.5, 1, 4])
def test_gradients_match_finite_differences(alpha):
    assert torch.autograd.gradcheck(
        lambda opinions: vcg_costs(opinions, alpha), PROFILE.clone().requires_grad_()
    )


@pytest.mark.parametrize("alpha", [-2, 0, 2])
def test_a_batch_is_priced_profile_by_profile(alpha):
    batch = torch.rand(2, 3, 5, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    singly = torch.stack([vcg_costs(profile, alpha) for profile in batch.flatten(0, 1)])
    torch.testing.assert_close(vcg_costs(batch, alpha), singly.view(2, 3, 5))


@pytest.mark.parametrize("alpha", [-2, 0, 0.5, 1, 3])
def test_cvxpy_agrees_with_the_closed_form(alpha):
    outcome = solve_mechanism(PROFILE, alpha)
    np.testing.assert_allclose(outcome.pooled, pool_opinions(PROFILE, alpha), atol=1e-4)
    np.testing.assert_allclose(outcome.costs, vcg_costs(PROFILE, alpha), atol=2e-4)


@pytest.mark.parametrize("alpha", [-1e-5, 4e-4, 0.008, 0.9996, 1.00001, 1.0004])
def test_cvxpy_stays_accurate_at_an_alpha_near_0_or_1(alpha):
    pooled, costs = solve_mechanism(PROFILE, alpha)
    np.testing.assert_allclose(pooled, pool_opinions(PROFILE, alpha), atol=3e-4)
    np.testing.assert_allclose(costs, vcg_costs(PROFILE, alpha), rtol=3e-3)


def squared_distance(opinions, pool):
    return cvxpy.sum_squares(opinions - pool[None])


def test_a_users_own_divergence_and_floor():
    opinions = torch.tensor([[0.9, 0.1], [1.0, 0.0], [0.2, 0.8]], dtype=torch.float64)
    outcome = solve_mechanism(opinions, squared_distance, lambda pool: [pool >= 0.35])
    # The others' means are 0.6, 0.55 and 0.95; the floor holds the last, and the pool, at 0.65.
    np.testing.assert_allclose(outcome.pooled, [0.65, 0.35], atol=1e-6)
    np.testing.assert_allclose(outcome.costs, [4 * 0.05**2, 4 * 0.1**2, 0], atol=1e-6)


def test_an_unsolved_mechanism_is_an_error():
    with pytest.raises(SolverError, match="infeasible"):
        solve_mechanism(PROFILE, 1, lambda pool: [pool >= 0.5])
    with pytest.raises(InputError, match="convex"):
        solve_mechanism(PROFILE, lambda opinions, pool: -squared_distance(opinions, pool))


def test_the_search_finds_the_lie_of_section_5():
    lie = best_misreport(SECTION_5, 2, -torch.inf, cost_scale=0)
    np.testing.assert_allclose(lie.report, [13 / 15, 2 / 15], atol=1e-5)
    np.testing.assert_allclose(lie.pooled, [0.6, 0.4], atol=1e-5)
    assert lie.gain == pytest.approx(0.6 * np.log(0.6 * 3) + 0.4 * np.log(0.4 * 1.5))


@pytest.mark.parametrize("alpha", [-5, -1, 0, 1, 2])
@pytest.mark.parametrize("opinions", [SECTION_5, PROFILE])
def test_lies_pay_unless_costs_are_charged_in_full(opinions, alpha):
    assert best_misreport(opinions, 2, alpha, cost_scale=0).gain > 1e-2
    assert best_misreport(opinions, 2, alpha, cost_scale=2).gain > 1e-3
    assert best_misreport(opinions, 2, alpha).gain < 1e-12


def test_rewards_are_priced_as_their_plackett_luce_opinions():
    rewards = PROFILE.log() + torch.tensor([[5.0], [-300.0], [0.0]])
    with mpmath.workdps(50):
        expected = exact.floats(list(exact.costs(PROFILE.numpy(), -2)))
    np.testing.assert_allclose(reward_vcg_costs(rewards, -2), expected, rtol=1e-9)
