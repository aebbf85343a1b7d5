"""The benchmarks still run. Their figures are not checked here."""

import importlib
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def test_every_theory_experiment_measures_and_draws(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS / "theory")
    monkeypatch.syspath_prepend(BENCHMARKS)
    theory = importlib.import_module("theory.__main__")
    for name, experiment in theory.EXPERIMENTS.items():
        assert all(map(math.isfinite, experiment.predicted.values()))
        once = replace(experiment, xs=experiment.xs[:1], trials=1)
        curves = theory.measure(once, seed=0)
        assert curves.keys() >= experiment.predicted.keys() and np.isfinite([*curves.values()]).all()
        theory.draw(once, {curve: values.repeat(2, 0) for curve, values in curves.items()}, tmp_path / name)
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_timer_prints_a_row_for_each_job_asked_for():
    command = [sys.executable, BENCHMARKS / "commands", "start-help", "start-mi*"]
    rows = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[2:]
    assert [row.split()[1] for row in rows] == ["start-help", "start-mistyped", "start-missing-file"]
