"""The definitions, written naively in high precision: the answers that the stable code must match."""

import json
import math
from pathlib import Path

import mpmath
import numpy as np
import pytest

REFERENCE_VALUES = Path(__file__).parents[2] / "shared" / "reference_values.json"
ALPHAS = [-1000, -30, -2, -1, -0.3, -0.0101, -0.0099, -1e-5, -1e-9, 0]
ALPHAS += [1e-12, 1e-9, 1e-5, 0.0099, 0.0101, 0.5, 1 - 1e-9, 1, 1 + 1e-9, 3, 30, 1000]


def reference_cases(*functions):
    """The published values for some functions, as pytest parameters."""
    if not REFERENCE_VALUES.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"{REFERENCE_VALUES} is absent"))]
    return [case for case in json.loads(REFERENCE_VALUES.read_text()) if case["fn"] in functions]


def floats(values):
    return np.array(values, dtype=object).astype(float)


def random_profile(generator, members, answers):
    """Opinions from nearly equal to nearly certain; a third of profiles have zeros."""
    profile = np.exp(generator.choice([0.01, 1, 1, 10]) * generator.normal(size=(members, answers)))
    if generator.random() < 1 / 3:
        profile *= (generator.random(profile.shape) > 0.3) | (profile == profile.max(1, keepdims=True))
    return profile / profile.sum(1, keepdims=True)


def all_vetoed(profile, alpha):
    return alpha <= 0 and not profile.all(0).any()


def aggregate(rewards, alpha, weights):
    weights = _normalised(weights)
    if alpha == 0:
        return mpmath.fdot(weights, rewards)
    return mpmath.log(mpmath.fdot(weights, [mpmath.exp(mpmath.mpf(alpha) * r) for r in rewards])) / alpha


def pool(profile, alpha):
    def power_mean(column):
        if alpha <= 0 and 0 in column:
            return 0
        if alpha == 0:
            return mpmath.root(mpmath.fprod(column), len(column))
        return (mpmath.fsum(p**alpha for p in column) / len(column)) ** (1 / mpmath.mpf(alpha))

    return _normalised([power_mean(column) for column in zip(*map(_normalised, profile), strict=True)])


def divergence(p, q, alpha):
    alpha, pairs = mpmath.mpf(alpha), list(zip(_normalised(p), _normalised(q), strict=True))
    if any((alpha <= 0 and a == 0 < b) or (alpha >= 1 and b == 0 < a) for a, b in pairs):
        return mpmath.inf
    pairs = [(a, b) for a, b in pairs if a and b]
    if alpha in (0, 1):
        return mpmath.fsum((a if alpha else -b) * mpmath.log(a / b) for a, b in pairs)
    return (1 - mpmath.fsum(a**alpha * b ** (1 - alpha) for a, b in pairs)) / (alpha * (1 - alpha))


def costs(profile, alpha):
    """Eq I.3 as it reads: the others' divergence from the pool, less that from their own pool."""
    pooled = pool(profile, alpha)
    for member in range(len(profile)):
        others = np.delete(profile, member, axis=0)
        theirs = pool(others, alpha)
        yield mpmath.fsum(divergence(p, pooled, alpha) - divergence(p, theirs, alpha) for p in others)


def digits_for_costs(profile, alpha):
    """Enough digits to survive the subtraction in `costs`."""
    return 80 + math.ceil(2 * abs(alpha) * -math.log10(profile[profile > 0].min()))


def _normalised(values):
    total = mpmath.fsum(values)
    return [mpmath.mpf(value) / total for value in values]
