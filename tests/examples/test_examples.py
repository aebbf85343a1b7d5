import runpy
import sys
from pathlib import Path

import lightning
import pytest

import hetrlhf
from hetrlhf.feedback.simulate import Simulation, simulate
from tests.tiny import write_rows

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    lightning.seed_everything(0)
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.parametrize("example", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_an_example_is_under_forty_lines(example):
    assert len((EXAMPLES / example).read_text().splitlines()) < 40


def test_thumbs_learns_two_opposite_tastes_on_new_prompts(tiny_model, tmp_path, monkeypatch):
    texts = simulate(Simulation(rank=2, prompts=110)).feedback
    rows = [
        {"prompt": texts.prompts[prompt], "response": response, "annotator": person}
        | {"liked": int(("hiking" in response) == (person == "hiker"))}
        for prompt, response in zip(texts.item_prompt, texts.responses, strict=True)
        for person in ("hiker", "reader")
    ]
    table, unseen = write_rows(tmp_path / "thumbs.jsonl", rows[:800]), rows[800:]
    run_example("thumbs.py", table, tiny_model(), tmp_path / "run", monkeypatch=monkeypatch)
    scores = hetrlhf.score(tmp_path / "run", unseen)
    right = [(score["reward"] > 0) == row["liked"] for score, row in zip(scores, unseen, strict=True)]
    assert sum(right) / len(right) > 0.9  # one reward for both is right half of the time
