"""Real processes, really killed. Each has one thread and a cache of its own, so results agree to the bit."""

import itertools
import os
import resource
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from unittest import mock

import pytest
import torch

from hetrlhf import InputError
from hetrlhf.api import run_directory
from hetrlhf.modules import FeedbackModule
from hetrlhf.runs import folder
from hetrlhf.runtime import cache
from hetrlhf.training import checkpoint_files
from hetrlhf.training.last_checkpoint import LastCheckpoint
from tests import tiny
from tests.modules import cases
from tests.processes import run_ranks, run_together

SETTINGS = {"trainer.max_epochs": 2, "checkpoint_minutes": 0, "data.batch_size": 7}
KILLED, TERMINATED, REFUSED = -signal.SIGKILL, 128 + signal.SIGTERM, 2


def before_call(number, owner, name, act):
    """In this process, do `act` with the arguments of that call of a function."""
    function, calls = getattr(owner, name), itertools.count(1)

    def counted(*arguments, **options):
        if next(calls) == number:
            act(*arguments)
        return function(*arguments, **options)

    setattr(owner, name, counted)


def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_half_written(descriptor):
    os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
    kill()


class Fatal(dict):
    """Entries for the cache that kill the writer once it has inserted them, and before it commits."""

    def items(self):
        yield from super().items()
        kill()


def kill_in_cache_write():
    put = cache.StateCache.put
    before_call(2, cache.StateCache, "put", lambda own, entries: put(own, Fatal(entries)))


def fill_disk(*_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


MISHAPS = {
    None: lambda: None,
    "cache write": kill_in_cache_write,
    "step": lambda: before_call(4, FeedbackModule, "on_after_backward", kill),
    "checkpoint": lambda: before_call(
        2, LastCheckpoint, "_save", lambda *_: before_call(1, os, "fsync", kill_half_written)
    ),
    "config": lambda: before_call(1, os, "replace", kill),
    "model": lambda: before_call(1, folder, "write_manifest", kill),
    "commit": lambda: before_call(2, checkpoint_files, "_remove_shards", kill),
    "sigterm": lambda: before_call(
        2, FeedbackModule, "on_after_backward", lambda _: os.kill(os.getpid(), signal.SIGTERM)
    ),
    "requeue": lambda: before_call(
        1, FeedbackModule, "on_after_backward", lambda _: os.kill(os.getpid(), signal.SIGUSR1)
    ),
    "stop": lambda: before_call(
        1, FeedbackModule, "on_after_backward", lambda module: setattr(module.trainer, "should_stop", True)
    ),
    "full at checkpoint": lambda: before_call(2, checkpoint_files, "_write", fill_disk),
    "full at model": lambda: before_call(1, FeedbackModule, "save", fill_disk),
    "full at cache": lambda: mock.patch.object(
        shutil, "disk_usage", lambda _: mock.Mock(total=1e9, free=1e7)
    ).start(),
}


def attempt(inputs, case, run, mishap=None, how="alone", settings=None, rank=0):
    os.environ["HETRLHF_CACHE"] = f"{run}-cache"
    if int(os.environ.get("LOCAL_RANK", 0)) == rank:
        MISHAPS[mishap]()
    own = {"data.batch_size": 4, "model.update.epochs": 1} if case == "ppo" else {}
    own |= {"data.batch_size": 5} if case == "shared" else {}  # it accumulates two batches a step
    try:
        cases.fit(inputs, case, run, how, SETTINGS | own | (settings or {}), resume=True)
    except InputError as error:
        run.with_suffix(".error").write_text(str(error))
        sys.exit(REFUSED)


def step_of(run):
    return cases.checkpoint_of(run)["global_step"]


def assert_tidy(run):
    assert [path.name for path in run.rglob(".*")] == []
    assert all(len(list(shards.iterdir())) <= 1 for shards in run.glob("checkpoints/*.shards"))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return cases.write_inputs(tmp_path_factory.mktemp("inputs"))


def attempt_all(inputs, out):
    for case in cases.CASES:
        attempt(inputs, case, out / case)


@pytest.fixture(scope="module")
def whole(inputs, tmp_path_factory):
    """Uninterrupted runs."""
    out = tmp_path_factory.mktemp("whole")
    assert run_ranks(1, attempt_all, inputs, out) == [0]
    return out


@pytest.mark.parametrize("case", cases.CASES)
def test_killed_in_a_step_or_in_a_checkpoint_a_run_ends_the_same(inputs, whole, tmp_path, case):
    run, steps = tmp_path / "run", [0]
    mishaps = ("step", "checkpoint") if case in ("pooled", "cluster_dpo", "ppo") else ("step",)
    for mishap in mishaps:
        assert run_ranks(1, attempt, inputs, case, run, mishap) == [KILLED]
        steps.append(step_of(run))
    assert steps == sorted(set(steps)) and steps[-1] < step_of(whole / case)
    assert bool(list(run.glob("checkpoints/.*.partial"))) == ("checkpoint" in mishaps)
    assert run_ranks(1, attempt, inputs, case, run) == [0]
    cases.assert_same_run(run, whole / case, 0)
    assert_tidy(run)


def test_killed_writing_the_config_the_cache_or_the_model(inputs, whole, tmp_path):
    case, run = "dpo", tmp_path / "run"
    for mishap, trace in {
        "config": "run/.config*",
        "cache write": "**/*-journal",
        "model": "run/.saving",
    }.items():
        assert run_ranks(1, attempt, inputs, case, run, mishap) == [KILLED]
        assert list(tmp_path.glob(trace)) and not (run / "model").exists()
    assert run_ranks(1, attempt, inputs, case, run) == [0]
    cases.assert_same_run(run, whole / case, 0)
    assert_tidy(run)


def test_sigterm_saves_the_step_in_hand(inputs, whole, tmp_path):
    run = tmp_path / "run"
    assert run_ranks(1, attempt, inputs, "ppo", run, "sigterm", "alone", {"checkpoint_minutes": 10}) == [
        TERMINATED
    ]
    assert step_of(run) == 2
    assert run_ranks(1, attempt, inputs, "ppo", run, "requeue", "alone", {"checkpoint_minutes": 10}) == [
        TERMINATED
    ]
    assert step_of(run) == 3


def test_sigterm_without_checkpoints_is_not_success(inputs, tmp_path):
    unsaved = {"trainer.enable_checkpointing": False}
    assert run_ranks(1, attempt, inputs, "pooled", tmp_path / "run", "sigterm", "alone", unsaved) == [
        TERMINATED
    ]


def test_a_request_to_stop_waits_for_the_end_of_an_accumulated_step(inputs, whole, tmp_path):
    for mishap, step in (("stop", 1), (None, step_of(whole / "shared"))):
        assert run_ranks(1, attempt, inputs, "shared", tmp_path / "run", mishap) == [0]
        assert step_of(tmp_path / "run") == step
    cases.assert_same_run(tmp_path / "run", whole / "shared", 0)


def test_a_full_disk_stops_the_run_with_the_cause_and_keeps_the_last_checkpoint(inputs, whole, tmp_path):
    run = tmp_path / "run"
    for mishap, step in {"full at checkpoint": 1, "full at model": step_of(whole / "dpo")}.items():
        assert run_ranks(1, attempt, inputs, "dpo", run, mishap) == [REFUSED]
        assert "cannot write" in (message := run.with_suffix(".error").read_text()) and "too large" in message
        assert step_of(run) == step and not (run / "model").exists()
    assert run_ranks(1, attempt, inputs, "dpo", run) == [0]
    cases.assert_same_run(run, whole / "dpo", 0)
    assert_tidy(run)


def test_the_cache_leaves_the_last_of_a_disk_to_the_run(inputs, whole, tmp_path):
    assert run_ranks(1, attempt, inputs, "pooled", tmp_path / "run", "full at cache") == [0]
    assert not list(tmp_path.rglob("*.sqlite"))
    cases.assert_same_run(tmp_path / "run", whole / "pooled", 1e-3)


def test_sharded_ranks_killed_in_a_checkpoint_end_the_same(inputs, tmp_path):
    run, steps = tmp_path / "run", []
    short = {"trainer.max_epochs": 1, "data.batch_size": 5}
    assert run_ranks(2, attempt, inputs, "cluster_dpo", tmp_path / "whole", None, "fsdp", short) == [0, 0]
    for mishap, rank in (("checkpoint", 1), ("commit", 0)):
        assert run_ranks(2, attempt, inputs, "cluster_dpo", run, mishap, "fsdp", short, rank)[rank] == KILLED
        steps.append(step_of(run))
    assert steps == [1, 3]
    assert run_ranks(2, attempt, inputs, "cluster_dpo", run, None, "fsdp", short) == [0, 0]
    cases.assert_same_run(run, tmp_path / "whole", 1e-5)
    assert_tidy(run)


def share_a_cache(inputs, out):
    cases.fit(inputs, "dpo", out / os.environ["NAME"], settings=SETTINGS)


def test_two_runs_share_a_cache(inputs, whole, tmp_path, empty_cache):
    assert run_together(share_a_cache, (inputs, tmp_path), [{"NAME": "a"}, {"NAME": "b"}]) == [0, 0]
    for name in "ab":
        cases.assert_same_run(tmp_path / name, whole / "dpo", 0)
    for path in (whole / "dpo-cache").rglob("*.sqlite"):
        assert keys_in(empty_cache / "trunks" / path.name) == keys_in(path) != set()


def keys_in(path):
    with closing(sqlite3.connect(path)) as database:
        return set(database.execute("SELECT key FROM states"))


def test_a_folder_in_use_or_finished_is_left_alone(inputs, whole, tmp_path):
    with run_directory.claimed(tmp_path / "run", "{}", resume=False):
        assert run_ranks(1, attempt, inputs, "axes", tmp_path / "run") == [REFUSED]
    assert "another run is writing" in (tmp_path / "run.error").read_text()
    finished = shutil.copytree(whole / "axes", tmp_path / "finished", ignore=shutil.ignore_patterns("*.ckpt"))
    with pytest.raises(InputError, match="is finished and has no checkpoint"):
        cases.fit(inputs, "axes", finished, settings=SETTINGS, resume=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [("cut", "is damaged"), ("flipped", "checksum"), ("code", "more than tensors"), ("newer", "version 99")],
)
def test_a_damaged_or_newer_checkpoint_is_refused(inputs, whole, tmp_path, damage, message):
    run = shutil.copytree(whole / "axes", tmp_path / "run")
    path = run / "checkpoints/last.ckpt"
    stored, checkpoint = path.read_bytes(), torch.load(path)
    weight = max(checkpoint["state_dict"].values(), key=torch.numel).numpy().tobytes()
    if damage in ("cut", "flipped"):
        path.write_bytes(stored[:-100] if damage == "cut" else stored.replace(weight, weight[::-1]))
    else:
        torch.save(checkpoint | ({"format_version": 99} if damage == "newer" else {"call": os.getcwd}), path)
    with pytest.raises(InputError, match=message):
        cases.fit(inputs, "axes", run, settings=SETTINGS, resume=True)
    assert (run / "metrics.json").exists()


def other_weights(inputs):
    tiny.build(inputs / "backbone", seed=1, language_head=True)


def other_activation(inputs):
    path = inputs / "backbone/config.json"
    path.write_text(path.read_text().replace('"silu"', '"relu"'))


def other_template(inputs):
    (inputs / "backbone/chat_template.jinja").write_text("{{ messages[0].content }}")


def other_reward(inputs):
    shutil.rmtree(inputs / "reward")
    cases.fit(inputs, "clustered", inputs / "reward", settings={"seed_everything": 1})


@pytest.mark.parametrize(
    ("case", "change", "named"),
    [
        ("pooled", other_weights, "backbone's weights"),
        ("cluster_dpo", other_weights, "backbone's weights"),
        ("sft", other_activation, r"settings \(hidden_act\)"),
        ("dpo", other_template, "chat template"),
        ("ppo", other_reward, "reward run's files"),
    ],
)
def test_a_run_whose_sources_have_changed_is_refused_and_stays(inputs, tmp_path, case, change, named):
    def contents():
        return {
            path: path.read_bytes()
            for path in run.rglob("*.*")
            if path.is_file() and "events" not in path.name
        }

    own, run = shutil.copytree(inputs, tmp_path / "inputs"), tmp_path / "run"
    cases.fit(own, case, run, settings={"trainer.max_steps": 1})
    before = contents()
    change(own)
    with pytest.raises(InputError, match=f"{named} have changed"):
        cases.fit(own, case, run, resume=True)
    assert contents() == before


def test_ppo_goes_on_from_a_checkpoint_of_format_1_with_new_anchors(inputs, tmp_path):
    cases.fit(inputs, "ppo", tmp_path, settings={"trainer.max_steps": 1})
    checkpoint = torch.load(tmp_path / "checkpoints/last.ckpt") | {"format_version": 1}
    del checkpoint["sources"], checkpoint["trained_on"]
    checkpoint["ppo"]["anchors"] = checkpoint["ppo"].pop("anchors_and_counts")[0]
    torch.save(checkpoint, tmp_path / "checkpoints/last.ckpt")
    later = {"trainer.max_epochs": 2, "model.reward.anchor_samples": 3}
    cases.fit(inputs, "ppo", tmp_path, settings=later, resume=True)
    assert {3} <= set(cases.checkpoint_of(tmp_path)["ppo"]["anchors_and_counts"][1].values()) <= {3, 6}
