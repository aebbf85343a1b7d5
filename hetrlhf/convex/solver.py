"""Running cvxpy, which is imported only when a problem needs it."""

import warnings
from typing import Any

# At Clarabel's own 0.99, large problems with a KL term stall against their exponential cones.
_STEP_FRACTION = 0.9


class SolverError(RuntimeError):
    """An optimisation ended without a certified optimum."""


def solve(problem: Any, checked_later: bool = False, **options: Any) -> float:
    """Solve a cvxpy problem and return its value. Any status but `optimal` is an error.

    A solution that is `checked_later` may also be a little inaccurate.
    """
    import cvxpy

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Solution may be inaccurate")
            problem.solve(**(options or {"solver": cvxpy.CLARABEL, "max_step_fraction": _STEP_FRACTION}))
    except cvxpy.SolverError as error:
        raise SolverError(f"the solver failed: {error}") from error
    if problem.status not in (cvxpy.OPTIMAL, *[cvxpy.OPTIMAL_INACCURATE] * checked_later):
        raise SolverError(f"the solver ended with status {problem.status!r}, not 'optimal'")
    return float(problem.value)
