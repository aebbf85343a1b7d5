import subprocess
import sys
from pathlib import Path

import torch

from tests.modules import two_ranks


def test_two_ranks_count_seven_rows_and_match_one_rank_with_clipping(tiny_model, tmp_path):
    command = [sys.executable, "-m", "tests.modules.two_ranks", tiny_model(), tmp_path]
    subprocess.run(command, check=True, timeout=300, cwd=Path(__file__).parents[2])
    alone = two_ranks.run(tiny_model(), ranks=1)
    assert alone["figures"][0] == 7
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), alone, atol=1e-4, rtol=1e-3)
