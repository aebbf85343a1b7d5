import importlib
import json
import math
import re
import runpy
import shlex
import shutil
import sys
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import pandas
import pytest

import hetrlhf
from hetrlhf.cli.main import COMMANDS, main
from hetrlhf.feedback.read import read_feedback
from hetrlhf.runtime import pretrained
from tests import tiny

pytestmark = pytest.mark.short_chains(fold=60)

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# These install the package or run this suite. The installation tests cover the first.
NOT_RUN = ("bin/test", "bin/setup", "pip", "source")


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [shlex.split(line, comments=True) for line in "".join(blocks).replace("\\\n", "").splitlines()]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def stand_ins(tiny_model, tmp_path, monkeypatch):
    """Small random models stand in for those on the hub."""
    stand_ins = {
        "HuggingFaceTB/SmolLM2-135M": tiny_model(language_head=True),
        "sentence-transformers/all-MiniLM-L6-v2": tiny_model("bert"),
        "sentence-transformers/all-mpnet-base-v2": tiny_model("bert"),
    }
    load = pretrained.load_pretrained
    monkeypatch.setattr(
        pretrained, "load_pretrained", lambda name, *a, **k: load(stand_ins.get(name, name), *a, **k)
    )
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_commands_run_as_written(page, stand_ins, monkeypatch):
    """Training stops after two steps, and the server once it is ready."""
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    written = []
    for program, *arguments in commands(page):
        if program.endswith("python"):
            runpy.run_path(str(ROOT / arguments[0]))
        elif program not in NOT_RUN:
            assert program in ("hetrlhf", "bin/hetrlhf", "bin/fit")
            arguments = ["fit"] * (program == "bin/fit") + arguments
            more = {"fit": ["--trainer.max_steps=2"], "serve": ["--port=0"]}.get(arguments[0], [])
            assert main(arguments + more) == 0
            written += [path for flag, path in pairwise(arguments) if flag == "--out"]
    assert len(written) >= 3 and all(Path(path).exists() for path in written)
    assert json.loads(Path("result/results.json").read_text())["heterogeneous"]


def test_a_new_head_likelihood_and_rule_go_through_fit_compare_adapt_and_ppo(stand_ins, monkeypatch):
    monkeypatch.setattr("hetrlhf.models.head.Head.max_steps", 100)

    def brief_fit(config, settings, fit=hetrlhf.fit, **options):
        brief = {"trainer.max_steps": 2, "model.rollout.max_new_tokens": 8} if "ppo" in config else {}
        return fit(config, settings | brief, **options)

    monkeypatch.setattr(hetrlhf, "fit", brief_fit)
    runpy.run_path(str(ROOT / "examples/simulated_votes.py"))
    blocks = python_blocks("docs/write-your-own.md")
    exec("\n".join(blocks), page := {"__name__": "reader"})
    assert len(blocks[0].splitlines()) < 40

    pooled = page["compared"]["models"]["pooled"]["accuracy"]
    assert page["compared"]["models"]["IdealPoint"]["accuracy"] > pooled + 0.05
    assert (
        page["fitted"].metrics["validation"]["accuracy"]
        > page["fitted"].metrics["validation"]["pooled"]["accuracy"]
    )
    assert {row["model"] for row in page["rows"]} == {"pooled", "shared", "mine"}
    for run in ("lapse", "lapse-compared/best", "lapse-with-dana"):
        scores = hetrlhf.score(run, "votes.csv")
        assert 0.85 < max(row["probability"] for row in scores) <= 0.9  # a tenth of clicks go the other way
    first = page["labels"][0]
    model = hetrlhf.load("lapse-compared/best")
    rewards = model.score_members(first["prompt"], [first["chosen"]])[0] - model.anchors()
    by_hand = page["envy_averse"](rewards, model.member_weights())
    assert hetrlhf.score(model, [first], alpha=page["envy_averse"], pessimism=0)[0][
        "chosen_reward"
    ] == pytest.approx(float(by_hand), abs=1e-4)
    for run in ("ideal", "lapse"):
        opposed = [row | {"annotator": "simulated-001"} for row in page["labels"]]
        accuracy = (
            hetrlhf.evaluate(f"{run}-with-dana", own, split="all")["accuracy"]
            for own in (page["labels"], opposed)
        )
        assert next(accuracy) > next(accuracy) + 0.1
        assert json.loads(Path(f"{run}-policy/metrics.json").read_text())["validation"]["kl"] != 0


def test_the_programs_of_the_first_release_still_run(stand_ins, monkeypatch):
    """In order, given the names and files that they take for granted. Another test runs TRL itself."""
    monkeypatch.setitem(sys.modules, "trl", trl := Mock())
    rows = tiny.simulated_rows(split=None, annotators=3, labels=8, prompts=3)
    people = ["alice", "ann", "bob"]
    rows = [row | {"annotator": people[int(row["annotator"][-1])]} for row in rows]
    prompt, responses = rows[0]["prompt"], [rows[0]["chosen"], rows[0]["rejected"]]
    candidates = [{"prompt": prompt, "response": response} for response in responses]
    tiny.write_rows(Path("training.jsonl"), rows)
    for name, table in {"votes": rows, "held_out": rows[:4], "prompts": [{"prompt": prompt}]}.items():
        pandas.DataFrame(table).to_csv(f"{name}.csv", index=False)
    settings = {"data.path": "votes.csv", "data.validation_share": 0, "model.backbone.frozen": 1}
    model = hetrlhf.fit("conf/reward/shared.yaml", settings, run_dir="result/best").model
    shutil.copytree("result/best", "lightning_logs/votes")

    page = {"run": "result/best", "prompt": prompt, "prompts": [prompt], "candidates": candidates}
    page |= {"backbone": model.backbone, "feedback": read_feedback(rows), "my_weights": [1, 0]}
    page |= {"answers": [row | {"annotator": "dana"} for row in rows[:5]]}
    for program in python_blocks("tests/docs/released_programs.md"):
        page["responses"] = candidates if "hetrlhf.ask" in program else responses
        exec(program, page)
    assert sum(page["found"].probabilities) == pytest.approx(1)
    assert set(hetrlhf.load("runs/clustered").clusters) == set(people)
    assert hetrlhf.generate("runs/fair", "prompts.csv", max_new_tokens=2)[0]["prompt"] == prompt
    rewards = trl.GRPOTrainer.call_args.kwargs["reward_funcs"](prompts=[prompt] * 2, completions=responses)
    fair = hetrlhf.score("result/best", candidates, alpha=-math.inf)
    assert rewards == pytest.approx([row["reward"] for row in fair], abs=1e-4)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


def test_the_readme_lists_every_page_and_the_reference_every_command():
    readme, reference = ((ROOT / page).read_text() for page in ("README.md", "docs/reference.md"))
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
    assert [command for command in COMMANDS if f"`{command} " not in reference] == []


def test_the_map_of_the_paper_names_real_code():
    names = re.findall(r"`([^`\n]+)`", (ROOT / "docs/paper.md").read_text())
    for path in (name for name in names if "/" in name):
        assert (ROOT / ("" if path.startswith("conf/") else "hetrlhf") / path).exists(), path
    for name in (name for name in names if re.fullmatch(r"(functional|convex|models)(\.\w+)+", name)):
        module, _, member = name.rpartition(".")
        assert hasattr(importlib.import_module(f"hetrlhf.{module}"), member), name
