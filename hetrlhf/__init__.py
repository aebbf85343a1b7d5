"""RLHF for when annotators disagree. Each command is a function here; its libraries load on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from hetrlhf.errors import InputError

if TYPE_CHECKING:
    from hetrlhf.api.adapt import adapt
    from hetrlhf.api.ask import ask
    from hetrlhf.api.benchmark import benchmark
    from hetrlhf.api.compare import compare
    from hetrlhf.api.confidence_set import confidence_set
    from hetrlhf.api.evaluate import evaluate
    from hetrlhf.api.export import export
    from hetrlhf.api.fit import fit
    from hetrlhf.api.forget import forget
    from hetrlhf.api.generate import generate
    from hetrlhf.api.pessimistic_policy import pessimistic_policy
    from hetrlhf.api.pool import pool
    from hetrlhf.api.profile import profile
    from hetrlhf.api.reward_function import reward_function
    from hetrlhf.api.score import score
    from hetrlhf.experiments.run import experiment
    from hetrlhf.runs.folder import load
    from hetrlhf.runs.history import Profile

__all__ = [
    "InputError",
    "Profile",
    "adapt",
    "ask",
    "benchmark",
    "compare",
    "confidence_set",
    "evaluate",
    "experiment",
    "export",
    "fit",
    "forget",
    "generate",
    "load",
    "pessimistic_policy",
    "pool",
    "profile",
    "reward_function",
    "score",
]

_HOMES = {"load": "runs.folder", "Profile": "runs.history", "experiment": "experiments.run"}
_PACKAGES = ("analysis", "convex", "data", "feedback", "functional", "metrics", "models", "modules", "runs")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"hetrlhf.{name}")
    if name in __all__:
        home = _HOMES.get(name, f"api.{name}")
        return getattr(importlib.import_module(f"hetrlhf.{home}"), name)
    raise AttributeError(f"module 'hetrlhf' has no attribute {name!r}")
