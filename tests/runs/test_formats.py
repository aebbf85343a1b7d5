"""Folders written when each format was fixed: every later version has to read them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import hetrlhf
from hetrlhf import InputError
from hetrlhf.runs.manifest import FORMAT_VERSION
from tests.fixtures import sorts
from tests.fixtures.make import outputs, train_reward

FIXTURES = Path(__file__).parents[1] / "fixtures"
CHECKPOINT = Path("reward/checkpoints/last.ckpt")


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def copied(request, tmp_path, monkeypatch):
    """What one format's runs gave, with a copy of their folder as the current one."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"format_{request.param}", tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_the_runs_give_what_they_gave_and_no_checkpoint_is_read(copied):
    CHECKPOINT.write_bytes(b"not a checkpoint")
    for name, values in outputs(Path()).items():
        torch.testing.assert_close(torch.tensor(values), torch.tensor(copied[name]), atol=1e-4, rtol=1e-4)


def test_the_checkpoint_resumes_to_an_uninterrupted_runs_weights(copied):
    assert train_reward("reward", epochs=2) == pytest.approx(copied["after_two_epochs"], abs=1e-4)


@pytest.fixture
def of_sorts(copied, monkeypatch):
    """What the further sorts of run gave, with their folder as the current one."""
    monkeypatch.chdir("sorts")
    return json.loads(Path("expected.json").read_text())


def test_every_sort_of_run_keeps_its_scores_and_intervals(of_sorts):
    for name, values in sorts.outputs().items():
        torch.testing.assert_close(values, of_sorts[name], atol=1e-3, rtol=1e-3, msg=f"{name}: {{}}".format)


@pytest.mark.parametrize("name", sorts.RESUMED)
def test_every_sort_of_checkpoint_resumes_to_an_uninterrupted_runs_scores(of_sorts, name):
    rewards = sorts.rewards(sorts.train(name, name, epochs=2).model)
    assert rewards == pytest.approx(of_sorts[f"{name}/after_two_epochs"], abs=5e-3)
    sorts.train(name, name, epochs=3)  # the checkpoint that it has just written goes on too


def test_a_run_that_is_adapted_and_saved_again_keeps_its_scores(of_sorts):
    newcomer = [
        json.loads(line) | {"annotator": "new"} for line in Path("votes.jsonl").read_text().splitlines()
    ]
    hetrlhf.adapt("compared/best", newcomer, "again")
    torch.testing.assert_close(
        hetrlhf.score("again", "probes.jsonl", interval=0.9), of_sorts["compared/best"], atol=1e-3, rtol=1e-3
    )


def test_a_newer_or_cut_checkpoint_is_refused(copied):
    torch.save(torch.load(CHECKPOINT) | {"format_version": 99}, CHECKPOINT)
    with pytest.raises(InputError, match=r"version 99.*upgrade"):
        train_reward("reward", epochs=2)
    CHECKPOINT.write_bytes(CHECKPOINT.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"last\.ckpt is damaged"):
        train_reward("reward", epochs=2)


@pytest.mark.parametrize("run", ["reward", "policy"])
def test_a_newer_run_or_any_cut_or_missing_file_is_refused(run, copied):
    for path in list(Path(run, "model").rglob("*.*")):
        whole = path.read_bytes()
        for damage in (
            lambda path=path, whole=whole: path.write_bytes(whole[: len(whole) // 2]),
            path.unlink,
        ):
            damage()
            with pytest.raises(InputError, match=r"damaged|not a finished run"):
                hetrlhf.load(run)
        path.write_bytes(whole)
    manifest = Path(run, "model/model.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match=r"version 99.*upgrade"):
        hetrlhf.export(run, "export")
