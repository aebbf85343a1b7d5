import json
from pathlib import Path

import datasets
import numpy
import pandas
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hetrlhf
from hetrlhf import InputError
from tests.tiny import fit, simulated_rows, write_rows

pytestmark = pytest.mark.short_chains(most=100)

ROOT = Path(__file__).parents[2]
CONFIGS = ["conf/quickstart.yaml", *sorted(str(p.relative_to(ROOT)) for p in ROOT.glob("conf/reward/*.yaml"))]


@pytest.fixture
def votes(tmp_path):
    return write_rows(tmp_path / "votes.jsonl", simulated_rows(None, labels=30, prompts=40))


@pytest.mark.parametrize("config", CONFIGS)
def test_every_shipped_config_takes_a_step_from_any_folder(config, tiny_model, votes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"model.backbone.name": tiny_model(), "trainer.max_steps": 1, "trainer.accelerator": "cpu"}
    if "axes" in config:
        rows = [{"prompt": "p", "response": "x" * size, "size": size} for size in range(20)]
        settings["data.path"] = write_rows(tmp_path / "ratings.jsonl", rows)
    elif "quickstart" not in config:
        settings["data.path"] = votes
    result = hetrlhf.fit(config, settings)
    assert result.run_dir.parent == Path("lightning_logs")
    assert json.loads((result.run_dir / "metrics.json").read_text())["steps"] == 1
    assert hetrlhf.load(result.run_dir).score("p", ["x", "yy"]).isfinite().all()


def test_counts_and_tensorboard(tiny_model, votes, tmp_path):
    metrics = fit("clustered", tiny_model(), votes, tmp_path / "run", data__batch_size=10).metrics
    assert metrics["train_records"] + metrics["validation"]["records"] == 120
    assert metrics["steps"] == -(-metrics["train_records"] // 10)
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    assert {
        *("train/loss", "train/tokens_per_second", "clusters/size_1", "clusters/reassigned"),
        *(
            "validation/accuracy",
            "validation/log_loss",
            "validation/calibration_error",
            "validation/worst_accuracy",
        ),
        "validation_annotators/accuracy/simulated-000",
    } <= set(events.Tags()["scalars"])
    assert events.Scalars("validation/accuracy")[-1].value == pytest.approx(metrics["validation"]["accuracy"])


def test_rankings_train_and_are_measured_as_pairs(tiny_model, tmp_path):
    rows = [
        {"prompt": str(prompt), "response": text, "annotator": who, "rank": sign * rank}
        for prompt in range(30)
        for who, sign in (("up", 1), ("down", -1))
        for rank, text in enumerate(["Travel alone.", "Take the train.", "Go to bed early."])
    ]
    path = write_rows(tmp_path / "ranks.jsonl", rows)
    metrics = fit("shared", tiny_model(), path, tmp_path / "run", model__backbone__pooling="mean").metrics
    assert (metrics["train_records"], metrics["validation"]["records"]) == (54, 18)
    assert (metrics["validation"]["accuracy"], metrics["validation"]["pooled"]["accuracy"]) == (1, 0.5)


def test_clustering_from_a_shared_run_keeps_its_representation(tiny_model, votes, tmp_path):
    shared = fit("shared", tiny_model(), votes, tmp_path / "shared").model
    fit("clustered", "unused/name", votes, tmp_path / "clustered", model__shared_run=tmp_path / "shared")
    clustered = hetrlhf.load(tmp_path / "clustered")
    torch.testing.assert_close(clustered.backbone.state_dict(), shared.backbone.state_dict(), atol=0, rtol=0)
    assert clustered.clusters.keys() == shared.annotators.keys()
    assert set(clustered.clusters.values()) == {0, 1}


def test_resume_goes_on_and_nothing_else_touches_an_existing_run(tiny_model, votes, tmp_path):
    def run(name, **settings):
        return fit("shared", tiny_model(), votes, tmp_path / name, data__batch_size=30, **settings)

    whole = run("whole", trainer__max_epochs=2, resume=True)
    run("parts", trainer__max_steps=3)
    with pytest.raises(InputError, match="already exists"):
        run("parts")
    with pytest.raises(InputError, match=r"model\.backbone\.frozen was 0\.7"):
        run("parts", resume=True, model__backbone__frozen=0.2)
    for _ in ("unfinished", "finished"):
        assert run("parts", trainer__max_epochs=2, resume=True).metrics["steps"] == whole.metrics["steps"]
        torch.testing.assert_close(hetrlhf.load(tmp_path / "parts").state_dict(), whole.model.state_dict())
    write_rows(votes, simulated_rows(None, labels=30, prompts=40, noise=5))
    with pytest.raises(InputError, match="have changed"):
        run("parts", trainer__max_epochs=3, resume=True)


@pytest.mark.parametrize("kind", [list, iter, pandas.DataFrame, datasets.Dataset.from_list])
def test_a_table_in_memory_trains_as_its_file_does(kind, tiny_model, votes, tmp_path):
    rows = list(map(json.loads, votes.read_text().splitlines()))
    from_file = fit("pooled", tiny_model(), votes, tmp_path / "file", trainer__max_steps=2)
    in_memory = fit(
        "pooled", tiny_model(), kind(rows), tmp_path / "memory", trainer__max_steps=numpy.int64(2)
    )
    torch.testing.assert_close(in_memory.model.state_dict(), from_file.model.state_dict())
    assert rows[0]["prompt"] not in (tmp_path / "memory/config.yaml").read_text()
