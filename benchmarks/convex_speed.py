"""Closed-form costs and the pessimistic policy against cvxpy.

python benchmarks/convex_speed.py {costs,policy}
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import cvxpy
import numpy as np
import torch

from hetrlhf.convex import Ellipsoid, fit_ellipsoid, pessimistic_policy, solve_mechanism, vcg_costs
from hetrlhf.convex.solver import SolverError, solve


def timed(function: Callable[..., Any], *arguments: Any, repeats: int = 1) -> tuple[float, Any]:
    """The median seconds of a call, and its result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds)), result


def costs() -> None:
    opinions = torch.from_numpy(np.random.default_rng(0).dirichlet(np.full(10, 2.0), 100))
    solve_mechanism(opinions[:2], 1)  # cvxpy's first solve loads its solver
    for alpha in (-1, 0, 0.5, 1, 2):
        ours, closed_form = timed(vcg_costs, opinions, alpha, repeats=50)
        theirs, solved = timed(solve_mechanism, opinions, alpha)
        print(
            f"alpha {alpha:4}: {1e3 * ours:.2f} ms against {1e3 * theirs:.0f} ms, {theirs / ours:.0f}x; "
            f"costs differ by {(closed_form - solved.costs).abs().max():.0e}"
        )


def direct_programme(ellipsoid: Ellipsoid, features: torch.Tensor, beta: float) -> float:
    """Eq F.2 over all prompts x candidates probabilities, against a uniform reference."""
    prompts, candidates, dimension = features.shape
    rows = (features - features.mean(1, keepdim=True)).flatten(0, 1).numpy()
    whiten = torch.linalg.cholesky(ellipsoid.matrix()).inverse().numpy()
    policy, shift = cvxpy.Variable((prompts, candidates), nonneg=True), cvxpy.Variable(dimension)
    own = cvxpy.Variable(dimension) if ellipsoid.bound else shift
    objective = ellipsoid.centre.numpy() @ own - ellipsoid.radius * cvxpy.norm(whiten @ own)
    if ellipsoid.bound:
        objective -= ellipsoid.bound * cvxpy.norm(shift - own)
    if beta:
        objective -= beta * (np.log(candidates) - cvxpy.sum(cvxpy.entr(policy)) / prompts)
    constraints = [cvxpy.sum(policy, axis=1) == 1, prompts * shift == rows.T @ cvxpy.vec(policy, order="C")]
    problem = cvxpy.Problem(cvxpy.Maximize(objective), constraints)
    # Clarabel's defaults are its fastest, but do not finish with a KL term.
    return solve(problem) if beta else solve(problem, solver=cvxpy.CLARABEL)


def policy() -> None:
    torch.manual_seed(0)
    truth, features = torch.randn(64).double() / 4, torch.randn(1000, 16, 64).double()
    differences = torch.randn(1000, 64).double()
    wins = (differences @ truth).sigmoid().bernoulli()
    for bound, beta in ((None, 0), (0.7 * float(truth.norm()), 0), (None, 0.1)):
        ellipsoid = fit_ellipsoid(differences, wins, bound=bound)
        ours, found = timed(pessimistic_policy, ellipsoid, features, None, beta, repeats=5)
        print(f"{'ball' if bound else 'no ball'}, beta {beta}: {found.value:.7f} in {ours:.3f} s", end="; ")
        try:
            theirs, value = timed(direct_programme, ellipsoid, features, beta)
            print(
                f"cvxpy {theirs:.2f} s, {theirs / ours:.0f}x; values differ by {abs(value - found.value):.0e}"
            )
        except SolverError as error:
            print(f"cvxpy: {error}")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (costs, policy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    jobs[parser.parse_args().job]()
