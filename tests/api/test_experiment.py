import html
import json
import math
import re
import shutil
from pathlib import Path

import mpmath
import pytest
import torch
import yaml
from safetensors.torch import load_file

import hetrlhf
from hetrlhf import InputError
from hetrlhf.api.arguments import flattened
from hetrlhf.cli.main import main
from hetrlhf.experiments import stages as experiment_runs
from hetrlhf.experiments.figure2 import summarise
from hetrlhf.modules import RewardModule
from tests.tiny import simulated_rows, write_rows

PAPER = Path(__file__).parents[2] / "conf/paper"
QUICK = {"trainer.accelerator": "cpu", "trainer.precision": "32-true", "trainer.enable_progress_bar": False}


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(language_head=True)


@pytest.fixture(scope="module")
def votes(tmp_path_factory):
    rows = simulated_rows(annotators=6, labels=6)
    held = [row | {"split": split} for row in rows[::2] for split in ("validation", "test")]
    return write_rows(tmp_path_factory.mktemp("data") / "votes.jsonl", rows + held)


@pytest.fixture
def one_run(model, votes, tmp_path):
    """A plan of a single run."""
    plan = {
        "experiment": 1,
        "title": "One",
        "data": str(votes),
        "seeds": [0],
        "in_process": True,
        "settings": QUICK,
        "backbones": {"tiny": {"name": model}},
        "reward": {"config": "conf/reward/pooled.yaml"},
        "variants": {"Naive": {}},
    }
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan))
    return tmp_path / "plan.yaml"


def config_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def weights_of(out):
    return load_file(out / "tiny/naive/seed0/model/backbone/model.safetensors")


def test_the_t_test_is_welchs():
    accuracies = {"Naive": [0.60, 0.61, 0.62], "PG": [0.64, 0.66, 0.68]}
    runs = {
        name: [{"accuracy": a, "log_loss": 1, "records": 9} for a in each]
        for name, each in accuracies.items()
    }
    summary = summarise(runs)
    assert summary["Naive"]["p"] is None
    # t = 0.05 / sqrt(0.0005 / 3), on 50 / 17 degrees of freedom; p by the incomplete beta function.
    t, freedom = 0.05 / math.sqrt(0.0005 / 3), 50 / 17
    p = float(mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t**2), regularized=True))
    assert [summary["PG"][name] for name in ("gain", "deviation", "t", "p")] == pytest.approx(
        [0.05, 0.02, t, p]
    )


def test_experiment_1_trains_each_variant_once_on_one_trunk(model, votes, tmp_path, empty_cache, monkeypatch):
    changes = {"data": votes, "seeds": [1], "in_process": True, "settings": QUICK}
    sft = {"config": "conf/paper/sft.yaml", "settings": {"data.path": str(votes)}}
    plan = yaml.safe_load((PAPER / "experiment1.yaml").read_text())
    plan["backbones"] = {"Tiny 1": {"name": model, "sft": sft}}
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan, sort_keys=False))
    results = hetrlhf.experiment(tmp_path / "plan.yaml", tmp_path / "out", changes)

    expected = {
        "naive": ("population", "linear", 0.7),
        "pg": ("annotator", "linear", 0.7),
        "pl": ("annotator", "linear", 1),
        "cg": ("cluster", "clustered", 0.7),
        "cl": ("cluster", "clustered", 1),
        "our_default": ("annotator", "bayesian", 0.7),
    }
    for (name, kinds), found in zip(expected.items(), results["backbones"]["Tiny 1"].values(), strict=True):
        run = tmp_path / "out/tiny_1" / name / "seed1"
        about, metrics = (
            json.loads((run / file).read_text()) for file in ("model/model.json", "metrics.json")
        )
        assert (about["member_kind"], about["head"]["kind"], about["backbone"]["frozen"]) == kinds
        assert about["base_model"].startswith(str(tmp_path / "out/tiny_1/sft"))
        assert (len(about["annotators"]), metrics["steps"], config_of(run)["seed_everything"]) == (5, 4, 1)
        assert found["accuracies"] == [metrics["validation"]["accuracy"]]
        optimizer = config_of(run)["model"]["init_args"]["optimizer"] or {}
        assert config_of(run)["model"]["init_args"]["backbone"]["tokenizer"] is None  # and not GPT-J's
        if name != "our_default":
            assert hetrlhf.load(run).head.weights().norm(dim=1).max() <= 4 + 1e-5
        if name in ("cg", "cl"):
            assert metrics["validation"]["log_loss"] < 1
        assert (optimizer.get("learning_rate") == 1e-6) == (name != "our_default")
    assert len(list(empty_cache.glob("trunks/*"))) == 2  # the frozen 70%, and the whole model
    assert (tmp_path / "out/figure2.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.setattr(experiment_runs.Runs, "_train_one", lambda *_: pytest.fail("trained again"))
    moved = shutil.move(tmp_path / "out", tmp_path / "moved")
    changes |= {"reward.settings.model.backbone.cache_gb": 1}
    assert hetrlhf.experiment(tmp_path / "plan.yaml", moved, changes) == results
    with pytest.raises(InputError, match=r"trained with data\.top_annotators 5, and it is now 4"):
        hetrlhf.experiment(
            tmp_path / "plan.yaml", moved, changes | {"reward.settings.data.top_annotators": 4}
        )


def test_an_interrupted_experiment_resumes_and_a_full_cache_changes_nothing(
    one_run, tmp_path, empty_cache, monkeypatch
):
    changes = {"settings.trainer.max_epochs": 2}
    hetrlhf.experiment(one_run, tmp_path / "whole", changes | {"settings.model.backbone.cache_gb": 1e-9})
    assert not list(empty_cache.glob("trunks/*"))
    epochs = []

    def interrupt_once(module):
        epochs.append(module.current_epoch)
        if epochs == [0, 1]:
            raise OSError("pre-empted")

    monkeypatch.setattr(RewardModule, "on_train_epoch_start", interrupt_once)
    with pytest.raises(OSError, match="pre-empted"):
        hetrlhf.experiment(one_run, tmp_path / "out", changes)
    hetrlhf.experiment(one_run, tmp_path / "out", changes)
    assert epochs.count(0) == 1
    torch.testing.assert_close(
        weights_of(tmp_path / "out"), weights_of(tmp_path / "whole"), atol=1e-6, rtol=0
    )


def test_a_run_in_its_own_process_takes_stacked_configs(one_run, tmp_path, capsys):
    (tmp_path / "short.yaml").write_text("trainer: {max_steps: 2}")
    options = ["--set", "in_process=false", "--config", str(tmp_path / "short.yaml")]
    assert main(["experiment", str(one_run), "--out", str(tmp_path / "out"), *options]) == 0
    metrics = json.loads((tmp_path / "out/tiny/naive/seed0/metrics.json").read_text())
    assert metrics["steps"] == 2
    assert f"Naive     {metrics['validation']['accuracy']:.1%}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("seed=[0]", "'seed'"),
        ("seeds=[0,0]", "different numbers"),
        ("experiment=3", "experiment: 1"),
        ("variants.Last.settings.model.backbone.frozn=1", "tiny/last/seed0.*frozn"),
        ("variants.naive={}", "share the folder"),
        ("reward.config=conf/absent.yaml", "no such config"),
        ("data=absent.csv", "absent.csv: no such file"),
        ("seeds", "NAME=VALUE"),
    ],
)
def test_a_bad_plan_is_refused_before_anything_trains(change, message, one_run, tmp_path, capsys):
    assert main(["experiment", str(one_run), "--out", str(tmp_path / "out"), "--set", change]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not list(tmp_path.glob("out/**/config.yaml"))


def test_another_folders_files_are_left_alone(one_run, tmp_path):
    with pytest.raises(InputError, match="never overwritten"):
        hetrlhf.experiment(one_run, tmp_path)


def test_experiment_2_shows_each_alphas_own_outputs(model, votes, tmp_path, monkeypatch):
    axes = ("accuracy", "coverage", "coherence")
    rows = [
        {"prompt": f"p{n}", "response": "x" * n, "split": "test" if n % 4 else "validation"}
        | {axis: 1 + n * (at + 1) % 7 for at, axis in enumerate(axes)}
        for n in range(1, 25)
    ]
    post = "<script>alert(1)</script> Plan a trip."
    changes = {"data": write_rows(tmp_path / "ratings.jsonl", rows), "prompts": votes, "backbone.name": model}
    changes |= {"in_process": True, "settings": QUICK | {"trainer.max_steps": 2}, "alpha_unit": 2}
    changes |= {"judged": 3, "max_new_tokens": 4, "posts": [post]}
    changes |= {"ppo.settings": {"model.rollout.max_new_tokens": 4, "model.optimizer.learning_rate": 0.1}}
    results = hetrlhf.experiment("conf/paper/experiment2.yaml", tmp_path / "out", changes)

    page = (tmp_path / "out/outputs.html").read_text()
    assert "<script" not in page and post in html.unescape(page)
    assert list(results["alphas"]) == ["-inf", "-1", "0", "1", "inf"] and tuple(results["axes"]) == axes
    for alpha, found in results["alphas"].items():
        run = tmp_path / f"out/alpha_{alpha}"
        assert float(config_of(run)["model"]["init_args"]["reward"]["alpha"]) == float(alpha) / 2
        greedy = hetrlhf.generate(run, [{"prompt": post}], max_new_tokens=4, temperature=0)[0]["response"]
        assert found["outputs"] == [greedy] != results["before"] and greedy.strip() in html.unescape(page)
        assert (tuple(found["members"]), found["prompts"]) == (axes, 3)

    monkeypatch.setattr("hetrlhf.experiments.run.evaluate", lambda *_, **__: pytest.fail("judged again"))
    assert hetrlhf.experiment("conf/paper/experiment2.yaml", tmp_path / "out", changes) == results


@pytest.mark.parametrize("name", ["dpo", "cluster_dpo", "pop_dpo"])
def test_the_papers_other_configs_take_a_step(name, model, votes, tmp_path):
    settings = QUICK | {"model.backbone.name": model, "data.path": votes, "trainer.max_steps": 1}
    assert hetrlhf.fit(PAPER / f"{name}.yaml", settings, run_dir=tmp_path).metrics["steps"] == 1


def test_wherever_the_paper_s_gpt_j_is_named_so_is_a_tokenizer():
    named = [
        (settings, name)
        for settings in (flattened(yaml.safe_load(path.read_text())) for path in PAPER.glob("*.yaml"))
        for name, value in settings.items()
        if value == "CarperAI/openai_summarize_tldr_sft"
    ]
    assert {own.get(name.removesuffix("name") + "tokenizer") for own, name in named} == {
        "EleutherAI/gpt-j-6b"
    }


@pytest.mark.parametrize("plan", sorted(path.name for path in PAPER.glob("experiment*.yaml")))
def test_every_run_of_a_shipped_plan_is_well_formed(plan, votes, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(experiment_runs.Runs, "_train_one", stop)
    with pytest.raises(KeyboardInterrupt):
        hetrlhf.experiment(PAPER / plan, tmp_path, {"seeds": [0]} if "1" in plan else {"prompts": votes})
