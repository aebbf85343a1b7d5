import runpy
import sys
from pathlib import Path

import lightning
import pytest
import torch

import hetrlhf
from hetrlhf.feedback.simulate import Simulation, simulate
from tests.tiny import fit, simulated_rows, write_rows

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
    fair = hetrlhf.score(tmp_path / "run", rows[:800], alpha=0, pessimism=0)
    assert sum(row["reward"] for row in fair) / 800 == pytest.approx(0, abs=1e-3)


def test_ppo_raises_the_worst_quarters_lower_limit(tiny_model, tmp_path, monkeypatch):
    model = tiny_model(language_head=True)
    votes = write_rows(tmp_path / "votes.jsonl", simulated_rows(annotators=8, labels=30, prompts=40))
    reward = fit(
        "shared", model, votes, tmp_path / "reward", model__estimator="plain", model__backbone__frozen=1
    )
    arguments = (reward.run_dir, votes, model, 1e-2, tmp_path / "policy")
    rule = run_example("worst_quarter.py", *arguments, monkeypatch=monkeypatch)["worst_quarter"]
    # A tenth at 1, and then 0.15 of the half at 2.
    assert rule(torch.tensor([2.0, 9.0, 1.0]), torch.tensor([0.5, 0.4, 0.1])) == pytest.approx(1.6)

    def rewards(policy):
        rows = hetrlhf.generate(policy, [{"prompt": "Plan a 2-day trip to Oslo."}] * 400, max_new_tokens=16)
        texts, items = reward.model.represent(rows[0]["prompt"], [row["response"] for row in rows])
        means = reward.model.head.all_members(texts).detach()[items]
        return means, means - reward.model.objective(None).doubts(texts)[items]

    (means, before), (_, after) = rewards(model), rewards(tmp_path / "policy")
    before, after = (rule(each - means.mean(0), torch.full((8,), 1 / 8)) for each in (before, after))
    assert after.mean() - before.mean() > 3 * ((before.var() + after.var()) / 400).sqrt()
