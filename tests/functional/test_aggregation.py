import math

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hetrlhf import functional
from hetrlhf.errors import InputError
from hetrlhf.functional import (
    aggregate_rewards,
    aggregate_rewards_prime,
    aggregate_rewards_scale_free,
    anchor_rewards,
)
from tests import exact

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
# Narrow enough that exp(alpha r) keeps every member visible in float64, as the strict axioms need.
reward = st.floats(-2, 2)
vectors = st.lists(reward, min_size=3, max_size=3).map(lambda r: torch.tensor(r, dtype=torch.float64))
finite_alphas = st.floats(-3, 3)
all_alphas = st.floats(allow_nan=False) | finite_alphas
steps = st.floats(0.01, 1)
both_rules = pytest.mark.parametrize("rule", [aggregate_rewards, aggregate_rewards_prime])


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


def order(rule, first, second, alpha):
    gap = float(rule(first, alpha) - rule(second, alpha))
    return 0 if abs(gap) < 1e-9 else math.copysign(1, gap)


@pytest.mark.parametrize("case", exact.reference_cases("aggregate_rewards", "aggregate_rewards_prime"))
def test_reference_values(case):
    found = getattr(functional, case["fn"])(tensor(*case["r"]), float(case["alpha"]))
    np.testing.assert_allclose(found, float(case["expected"]), rtol=1e-9)


@pytest.mark.parametrize("alpha", exact.ALPHAS)
def test_weighted_rules_match_high_precision(alpha):
    generator = np.random.default_rng(1)
    for scale in [1e-6, 0.1, 1, 100, 1e4] * 2:
        rewards, weights = scale * generator.normal(size=5), np.exp(5 * generator.normal(size=5))
        with mpmath.workdps(60):
            plain = exact.aggregate(rewards, alpha, weights)
            prime = mpmath.expm1(alpha * plain) / alpha if alpha else plain
            power = mpmath.exp(exact.aggregate([mpmath.log(abs(r)) for r in rewards], alpha, weights))
        rewards, weights = torch.tensor(rewards), torch.tensor(weights)
        found = [
            aggregate_rewards(rewards, alpha, weights),
            aggregate_rewards_prime(rewards, alpha, weights),
            aggregate_rewards_scale_free(rewards.abs(), alpha, weights),
        ]
        np.testing.assert_allclose(found, exact.floats([plain, prime, power]), rtol=1e-9)


@pytest.mark.parametrize("alpha", [-math.inf, -1e300, -1e-44, 1e-320, 1e39, math.inf, *exact.ALPHAS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_narrow_floats_stay_finite_and_gradients_sum_to_one(alpha, dtype):
    rewards = torch.tensor([[3e38, -3e38, 0], [1e4, -1e4, 3], [1, 1, 1]], dtype=dtype, requires_grad=True)
    found = aggregate_rewards(rewards, alpha)
    found.sum().backward()
    assert found.dtype == dtype and found.isfinite().all()
    np.testing.assert_allclose(rewards.grad.sum(-1).float(), 1, atol=1e-2)


def test_prime_fits_where_its_exponential_alone_would_overflow():
    expected = float(mpmath.exp(mpmath.mpf(0.712) * 1000) / 1000)
    assert float(aggregate_rewards_prime(tensor(0.712), 1000)) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("alpha", [-4, -1e-9, 0, 1e-3, 60])
def test_the_gradient_is_the_softmax(alpha):
    rewards = tensor(1, -0.5, 1.05).requires_grad_()
    aggregate_rewards(rewards, alpha).backward()
    torch.testing.assert_close(rewards.grad, (alpha * rewards.detach()).softmax(-1))


@pytest.mark.parametrize("alpha", [-math.inf, -1, 0, 2, math.inf])
def test_a_weight_counts_as_that_many_members(alpha):
    weighted = aggregate_rewards(tensor(1, 3, math.nan, -9), alpha, torch.tensor([2, 1, 0, 0]))
    torch.testing.assert_close(weighted, aggregate_rewards(tensor(1, 1, 3), alpha))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: aggregate_rewards(tensor(1), math.nan), "NaN"),
        (lambda: aggregate_rewards(tensor(), 1), "one or more members"),
        (lambda: aggregate_rewards(tensor(1, 2), 1, tensor(2, -1)), "non-negative"),
        (lambda: aggregate_rewards(tensor(1, 2), 1, tensor(1)), "do not end in 2"),
        (lambda: aggregate_rewards_prime(tensor(1, 2), math.inf), "infinite alpha"),
        (lambda: aggregate_rewards_scale_free(tensor(1, -2), 1), "non-negative rewards"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


@both_rules
@quick
@given(vectors, finite_alphas, steps)
def test_monotonicity(rule, rewards, alpha, step):
    assert rule(rewards + tensor(step, 0, 0), alpha) > rule(rewards, alpha)


@quick
@given(vectors, all_alphas, st.permutations(range(3)))
def test_symmetry(rewards, alpha, permutation):
    torch.testing.assert_close(
        aggregate_rewards(rewards[permutation], alpha), aggregate_rewards(rewards, alpha)
    )


@quick
@given(vectors, vectors, all_alphas)
def test_continuity_with_lipschitz_constant_one(first, second, alpha):
    gap = aggregate_rewards(first, alpha) - aggregate_rewards(second, alpha)
    assert gap.abs() <= (first - second).abs().max() + 1e-12


@both_rules
@quick
@given(vectors, vectors, reward, finite_alphas)
def test_independence_of_unconcerned_agents(rule, first, second, shared, alpha):
    without = order(rule, first, second, alpha)
    joined = [torch.cat([rewards, tensor(shared)]) for rewards in (first, second)]
    assert without * order(rule, *joined, alpha) >= 0


@quick
@given(vectors, st.floats(-100, 100), all_alphas)
def test_translation_by_a_common_constant(rewards, shift, alpha):
    torch.testing.assert_close(
        aggregate_rewards(rewards + shift, alpha), aggregate_rewards(rewards, alpha) + shift
    )


@both_rules
@quick
@given(reward, reward, steps, st.floats(0.05, 2))
def test_pigou_dalton_holds_below_zero_and_reverses_above(rule, poorer, bystander, step, size):
    before, after = (
        tensor(poorer, poorer + 3 * step, bystander),
        tensor(poorer + step, poorer + 2 * step, bystander),
    )
    assert [order(rule, after, before, alpha) for alpha in (-size, 0, size)] == [1, 0, -1]


def test_the_axioms_that_fail():
    assert order(aggregate_rewards, tensor(0, 2), tensor(0, 1), -math.inf) == 0  # min is not leximin
    first, second, offsets = tensor(1, 0), tensor(0, 1), tensor(5, 0)
    assert order(aggregate_rewards, first + offsets, second + offsets, -1) == -1
    assert order(aggregate_rewards, first - offsets, second - offsets, -1) == 1


@quick
@given(vectors, st.floats(0.01, 100), all_alphas)
def test_the_scale_free_rule_scales_with_its_rewards(rewards, scale, alpha):
    scaled = aggregate_rewards_scale_free(scale * rewards.exp(), alpha)
    torch.testing.assert_close(scaled, scale * aggregate_rewards_scale_free(rewards.exp(), alpha))


def test_anchoring_removes_offsets():
    rewards = tensor([1, 10], [3, 30], [100, 100])
    anchored = anchor_rewards(rewards + tensor(7, -4), reference=tensor(3, 1, 0))
    torch.testing.assert_close(anchored, rewards - tensor(1.5, 15))


@pytest.mark.parametrize("alpha", exact.ALPHAS)
def test_the_float32_gradient_of_prime_is_its_exponential(alpha):
    rewards = (torch.tensor([80.0, 1, -1e4]) / (alpha if abs(alpha) > 1e-3 else 1)).requires_grad_()
    aggregate_rewards_prime(rewards, alpha).backward()
    torch.testing.assert_close(rewards.grad, ((alpha * rewards.detach().double()).exp() / 3).float())
