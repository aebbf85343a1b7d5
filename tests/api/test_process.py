"""A library call leaves the process as it found it."""

import ctypes
import logging
import os
import random
import signal
import warnings

import numpy
import pytest
import torch

import hetrlhf
from tests import tiny

pytestmark = pytest.mark.short_chains(most=20)


def snapshot():
    loggers = {name: each for name, each in logging.root.manager.loggerDict.items() if hasattr(each, "level")}
    return {
        "random": (random.getstate(), repr(numpy.random.get_state()), torch.get_rng_state().tolist()),
        "environment": {name: text for name, text in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "threads": torch.get_num_threads(),
        "switches": (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark),
        "warnings": list(warnings.filters),
        "levels": {name: each.level for name, each in loggers.items() if each.level},
    }


@pytest.fixture(scope="module")
def calls(tiny_model, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("runs"), tiny_model(language_head=True)
    rows = tiny.simulated_rows(labels=4)

    def fit(out, config="shared", **settings):
        return tiny.fit(config, model, rows, out, **settings)

    def fail(out):
        with pytest.raises(hetrlhf.InputError):
            fit(out, data__columns={"prompt": "absent"})

    fit(folder / "reward")
    fit(folder / "policy", "dpo", model__backbone__lora_rank=2)
    return {
        "fit": lambda out: fit(out, seed_everything=5, trainer__deterministic=True, trainer__benchmark=False),
        "failed fit": fail,
        "compare": lambda out: hetrlhf.compare(rows, tiny_model("bert"), out),
        "score": lambda _: hetrlhf.score(folder / "reward", rows),
        "generate": lambda _: hetrlhf.generate(folder / "policy", rows, max_new_tokens=2),
    }


@pytest.mark.parametrize("name", ["fit", "failed fit", "compare", "score", "generate"])
def test_a_call_leaves_the_process_as_it_found_it(name, calls, tmp_path, monkeypatch, request):
    calls[name](tmp_path / "first")  # libraries add their own filters and levels as they are imported
    threads, handler = torch.get_num_threads(), signal.signal(signal.SIGUSR1, lambda *_: None)
    request.addfinalizer(lambda: (torch.set_num_threads(threads), signal.signal(signal.SIGUSR1, handler)))
    monkeypatch.setattr(ctypes.CDLL, "mallopt", lambda *_: pytest.fail("it set the allocator"), raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setenv("PL_GLOBAL_SEED", "3")
    monkeypatch.delenv("PL_SEED_WORKERS", raising=False)
    torch.set_num_threads(1 if name == "compare" else 2)  # its sampler crawls on cores that are shared
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(1234)
    warnings.resetwarnings()
    lightning = logging.getLogger("lightning.pytorch")
    monkeypatch.setattr(lightning, "level", logging.INFO)
    before = snapshot()
    calls[name](tmp_path / "second")
    after = snapshot()
    assert [part for part in before if before[part] != after[part]] == []
