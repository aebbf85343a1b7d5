"""People come back with more labels, travel as profiles, and leave. The annotators are simulated."""

import json

import numpy as np
import pandas
import pytest
import torch
from safetensors.torch import load_file

import hetrlhf
from hetrlhf.cli.main import main
from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import record_keys
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.simulate import Simulation, simulate
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.bayesian import fit_bayesian_head
from hetrlhf.models.head import TableHead
from hetrlhf.models.linear_head import LinearHead
from hetrlhf.models.peers import PAL
from hetrlhf.models.reward import RewardModel
from hetrlhf.runs.folder import save
from tests import tiny

SIMULATED = simulate(Simulation(annotators=10, labels=40, clusters=2, rank=3, noise=0.3, prompts=30))
KNOWN, DANA = SIMULATED.rows[:320], [row | {"annotator": "dana"} for row in SIMULATED.rows[360:]]
FIRST = KNOWN[0]["annotator"]
KINDS = ["bayesian", "plain", "pal", "clustered", "pooled", "alike"]


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    folder, feedback = tmp_path_factory.mktemp("runs"), read_feedback(KNOWN)
    backbone = Backbone(BackboneConfig(tiny_model("bert"), frozen=1))
    texts, names = backbone.represent(feedback), feedback.annotators
    records = texts, feedback, torch.from_numpy(feedback.annotator)
    bayesian, clusters = fit_bayesian_head(texts, feedback), dict(zip(names, [0, 1] * 4, strict=True))
    centres = TableHead.of(bayesian, bayesian.weights()[[0, 1, -1]], torch.ones(2) / 2)
    torch.manual_seed(0)
    models = {
        "bayesian": RewardModel.personal(backbone, bayesian, names, clusters),
        "plain": RewardModel.personal(backbone, LinearHead(32, 8, ridge=0.1).fit(*records), names),
        "pal": RewardModel.personal(backbone, PAL(32, 8).replaced(max_steps=30).fit(*records), names),
        "clustered": RewardModel.clustered(backbone, centres, clusters),
        "pooled": RewardModel.pooled(backbone, fit_bayesian_head(texts, feedback, rank=0), names),
    }
    models["alike"] = RewardModel.personal(backbone, models["pooled"].head.shared_by(8), names)
    for name, model in models.items():
        model.summarise(texts, feedback)
        save(model, folder / name)
    return folder


def chances(run, rows, **options):
    return np.array([row["probability"] for row in hetrlhf.score(run, rows, **options)])


@pytest.mark.parametrize("name", ["dana", FIRST])
@pytest.mark.parametrize("kind", KINDS)
def test_sittings_give_what_one_would_and_repeats_count_once(runs, tmp_path, kind, name):
    """Dana's taste is the opposite of the first annotator's."""
    rows, others = [row | {"annotator": name} for row in DANA], KNOWN[40::9]
    whole = hetrlhf.adapt(runs / kind, rows[:30])
    hetrlhf.adapt(runs / kind, rows[:12], tmp_path / "first")
    twice = hetrlhf.adapt(hetrlhf.adapt(tmp_path / "first", rows[8:30]), rows[:5])
    assert chances(twice, rows) == pytest.approx(chances(whole, rows), abs=1e-3)
    assert (twice.members, twice.clusters) == (whole.members, whole.clusters)
    assert chances(twice, others) == pytest.approx(chances(runs / kind, others), abs=1e-4)
    assert chances(whole, rows[:30]).mean() > chances(runs / kind, rows[:30]).mean()


def test_ratings_and_comparisons_add_up_over_sittings(runs):
    plans = sorted({row[side] for row in DANA for side in ("chosen", "rejected")})
    rated = [
        {"prompt": "Plan.", "response": plan, "annotator": "dana", "rating": 3 + round(reward)}
        for plan, reward in zip(plans, SIMULATED.true_rewards(plans)[:, 9], strict=True)
    ]
    whole = hetrlhf.adapt(hetrlhf.adapt(runs / "bayesian", rated), DANA[:3])
    spread = runs / "bayesian"
    for sitting in (DANA[:3], rated[:4], rated[4:5], rated[4:]):
        spread = hetrlhf.adapt(spread, sitting)
    assert chances(spread, DANA) == pytest.approx(chances(whole, DANA), abs=1e-3)


def test_training_rows_do_not_count_again_and_unanswered_questions_are_skipped(runs, caplog):
    before = chances(runs / "bayesian", KNOWN[:40])
    assert chances(hetrlhf.adapt(runs / "bayesian", KNOWN[:40]), KNOWN[:40]) == pytest.approx(before)
    assert "had made in training" in caplog.text
    sheet = hetrlhf.ask(runs / "bayesian", DANA, "dana", 6)
    answered = [row | {"choice": "a"} for row in sheet[:3]]
    partly = hetrlhf.adapt(runs / "bayesian", [*answered, sheet[3], sheet[4] | {"choice": " "}, sheet[5]])
    assert "Left out 3 rows: their question was not answered" in caplog.text
    assert chances(partly, DANA) == pytest.approx(chances(hetrlhf.adapt(runs / "bayesian", answered), DANA))


def test_a_profile_stands_in_for_an_adapted_run(runs, tiny_model, tmp_path):
    run, file, out = str(runs / "bayesian"), str(tmp_path / "dana.profile"), tmp_path / "scores.jsonl"
    for at, rows in enumerate((DANA[:6], DANA[6:10])):
        assert (
            main(["adapt", run, str(tiny.write_rows(tmp_path / f"{at}.jsonl", rows)), "--profile", file]) == 0
        )
    adapted, nameless = hetrlhf.adapt(run, DANA[:10]), [row | {"annotator": None} for row in DANA]
    data = tiny.write_rows(tmp_path / "data.jsonl", nameless)
    assert main(["score", run, str(data), "--profile", file, "--out", str(out)]) == 0
    found = [json.loads(line)["probability"] for line in out.read_text().splitlines()]
    assert found == pytest.approx(chances(adapted, DANA), abs=1e-4)
    assert (tmp_path / "dana.profile").stat().st_size < 10_000
    assert hetrlhf.ask(run, DANA, "dana", profile=file)[0] == pytest.approx(
        hetrlhf.ask(adapted, DANA, "dana")[0], abs=1e-4
    )
    policy, options = tiny_model(language_head=True), {"best_of": 8, "max_new_tokens": 4, "precision": "fp32"}
    prompts = [{"prompt": f"Plan {at}."} for at in range(4)]
    picked = hetrlhf.generate(
        policy, prompts, reward=run, profile=hetrlhf.profile(adapted, "dana"), **options
    )
    expected = hetrlhf.generate(policy, prompts, reward=adapted, annotator="dana", **options)
    assert [row["response"] for row in picked] == [row["response"] for row in expected]
    assert chances(hetrlhf.forget(run, FIRST), DANA, profile=file) == pytest.approx(found, abs=1e-4)
    with pytest.raises(InputError, match="made for another run"):
        hetrlhf.score(runs / "plain", DANA, profile=file)
    with pytest.raises(InputError, match="for one person"):
        hetrlhf.adapt(run, KNOWN[:3], profile=file)
    with pytest.raises(InputError, match="not a profile"):
        hetrlhf.adapt(run, DANA, profile=data)


@pytest.mark.parametrize("kind", KINDS)
def test_a_forgotten_person_leaves_no_id_weights_or_records(runs, tmp_path, kind):
    adapted = hetrlhf.adapt(
        runs / kind, [*DANA[:20], *(row | {"annotator": FIRST} for row in DANA[20:])], tmp_path / "in"
    )
    arguments = ["--annotator", "dana", "--annotator", FIRST, "--out", str(tmp_path / "out")]
    assert main(["forget", str(tmp_path / "in"), *arguments]) == 0
    left, others = hetrlhf.load(tmp_path / "out"), KNOWN[40:]
    manifest = (tmp_path / "out/model/model.json").read_text()
    assert "dana" not in manifest and FIRST not in manifest and not left.history.tables
    assert not np.isin(record_keys(read_feedback([*KNOWN[:40], *DANA])), left.trained).any()
    assert np.isin(record_keys(read_feedback(others)), left.trained).all()
    assert chances(left, others) == pytest.approx(chances(adapted, others), abs=1e-4)
    assert np.isfinite(hetrlhf.score(left, others[:2], alpha=-1, interval=0.9)[0]["chosen_interval"]).all()
    stored = np.concatenate(
        [own.flatten() for own in load_file(tmp_path / "out/model/head.safetensors").values()]
    )
    if kind in ("bayesian", "plain", "pal"):
        trained = hetrlhf.load(runs / kind).head
        theirs = [trained.weights()[0], adapted.head.weights()[0], adapted.head.weights()[-2]]
        theirs += [own[0] for own in trained.parameters() if len(own) == 8]
        assert not any(np.isin(own[1:3].detach(), stored).all() for own in theirs)
    if kind in ("plain", "pal"):
        torch.testing.assert_close(left.head.weights()[-1], left.head.weights()[:-1].mean(0))


def test_forget_refuses_a_stranger_and_writes_nothing(runs, tmp_path):
    with pytest.raises(InputError, match="no annotator 'nobody'"):
        hetrlhf.forget(runs / "plain", "nobody", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_score_keeps_id_columns_and_gives_a_frame_for_a_frame(runs):
    frame = pandas.DataFrame(DANA[:3], index=["x", "y", "z"]).assign(**{"Row ID": ["007", "8", "9"]})
    scored = hetrlhf.score(runs / "plain", frame, keep="Row ID")
    assert (list(scored.index), list(scored["Row ID"])) == (["x", "y", "z"], ["007", "8", "9"])
    assert list(scored["probability"]) == pytest.approx(chances(runs / "plain", DANA[:3]))
    with pytest.raises(InputError, match="no column 'id'"):
        hetrlhf.score(runs / "plain", frame, keep=["id"])
