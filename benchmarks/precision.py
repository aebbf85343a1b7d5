"""The largest relative error of each formula in float64, against its definition in mpmath.

python -m benchmarks.precision [--cases 40]
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator

import mpmath
import numpy as np
import torch

from hetrlhf import convex, functional
from tests import exact

SMALLEST, LARGEST = 1e-300, 1e300
Comparison = tuple[str, torch.Tensor, object]


def reference_cases() -> Iterator[Comparison]:
    for case in json.loads(exact.REFERENCE_VALUES.read_text()) if exact.REFERENCE_VALUES.exists() else ():
        if case["expected"] != "error":
            function = getattr(convex if case["fn"] == "vcg_costs" else functional, case["fn"])
            inputs = [torch.tensor(case[name], dtype=torch.float64) for name in "rPpq" if name in case]
            yield "reference values", function(*inputs, float(case["alpha"])), case["expected"]


def random_cases(alpha: float, generator: np.random.Generator) -> Iterator[Comparison]:
    profile = exact.random_profile(generator, generator.integers(2, 7), generator.integers(2, 6))
    rewards = 10 ** generator.uniform(-6, 4) * generator.normal(size=len(profile))
    opinions = torch.tensor(profile)
    mpmath.mp.dps = 80
    aggregate = exact.aggregate(rewards, alpha, np.ones(len(rewards)))
    prime = mpmath.expm1(alpha * aggregate) / alpha if alpha else aggregate
    yield "aggregate_rewards", functional.aggregate_rewards(torch.tensor(rewards), alpha), aggregate
    yield "aggregate_rewards_prime", functional.aggregate_rewards_prime(torch.tensor(rewards), alpha), prime
    yield "divergence", functional.divergence(*opinions[:2], alpha), exact.divergence(*profile[:2], alpha)
    if not exact.all_vetoed(profile, alpha):
        yield "pool_opinions", functional.pool_opinions(opinions, alpha), exact.pool(profile, alpha)
        if (digits := exact.digits_for_costs(profile, alpha)) < 3000:
            mpmath.mp.dps = digits
            noise = mpmath.mpf(10) ** (30 - digits)
            costs = [cost if cost > noise else 0 for cost in exact.costs(profile, alpha)]
            yield "vcg_costs", convex.vcg_costs(opinions, alpha), costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=40, help="for each of 22 alphas from -1000 to 1000")
    cases, generator = parser.parse_args().cases, np.random.default_rng(0)
    comparisons = list(reference_cases())
    comparisons += [each for alpha in exact.ALPHAS * cases for each in random_cases(alpha, generator)]
    errors, at_zeros = defaultdict(list), defaultdict(list)
    for name, found, expected in comparisons:
        found, expected = found.numpy().ravel(), exact.floats(expected).ravel()
        fits = (abs(expected) > SMALLEST) & (abs(expected) < LARGEST)
        errors[name].append(abs(found[fits] / expected[fits] - 1).max(initial=0))
        at_zeros[name].append(abs(found[abs(expected) <= SMALLEST]).max(initial=0))
    for name, worst in errors.items():
        print(
            f"{name:24} {len(worst):4} cases: {np.max(worst):.1e}; zeros within {np.max(at_zeros[name]):.0e}"
        )


if __name__ == "__main__":
    main()
