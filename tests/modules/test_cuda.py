"""Every module on the GPUs that are at hand, against the CPU."""

import pytest
import torch

from tests.modules import cases
from tests.processes import run_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return cases.write_inputs(tmp_path_factory.mktemp("inputs"))


def on_gpus(inputs, case, out, how, ranks):
    for precision in ("32-true", "bf16-mixed"):
        settings = {"trainer.accelerator": "cuda", "trainer.precision": precision}
        cases.fit(inputs, case, out / precision, how, settings | {"trainer.max_steps": 1}, ranks=ranks)
        cases.fit(inputs, case, out / precision, how, settings, resume=True, ranks=ranks)


@pytest.mark.parametrize("how", ["alone", "ddp", "fsdp"])
@pytest.mark.parametrize("case", cases.CASES)
def test_a_run_resumed_on_cuda_ends_as_on_the_cpu(inputs, tmp_path, case, how):
    ranks = 1 if how == "alone" else min(torch.cuda.device_count(), 2)
    assert run_ranks(ranks, on_gpus, inputs, case, tmp_path, how, ranks) == [0] * ranks
    cases.fit(inputs, case, tmp_path / "cpu")
    cases.assert_same_run(tmp_path / "32-true", tmp_path / "cpu", 1e-2)
