"""Stars, sliders and votes, by raters who differ in how they use the scale, and sometimes in taste."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import expit
from torch.nn.functional import pad

import hetrlhf
from hetrlhf import InputError
from hetrlhf.analysis.candidates import Extras
from hetrlhf.analysis.raters import rater_habits
from hetrlhf.analysis.verdict import examine
from hetrlhf.cli.main import main
from hetrlhf.feedback.ratings import compared
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.backbone import describe
from hetrlhf.models.bayesian import fit_bayesian_head
from hetrlhf.models.peers import LoRe
from tests import tiny, words

pytestmark = pytest.mark.short_chains

HARSH, NARROW, NOISY = "p0", "p2", "p4"


def rated(people, each, seed=0, camps=False, votes=False):
    """Every rating is of another prompt. `truth` is its mean; in `camps`, odd people mind `tone`."""
    generator, rows = np.random.default_rng(seed), []
    for who in people:
        name, traits = f"p{who}", generator.normal(size=(each, 2))
        worth = traits @ [1, -1.5 if camps and who % 2 else 1] - 2.5 * (name == HARSH)
        scale, noise = 3 if name == NARROW else 10, 4 if name == NOISY else 0.7
        truth = expit(worth) if votes else 50 + scale * worth
        given = generator.random(each) < truth if votes else truth + scale * generator.normal(0, noise, each)
        for at, (depth, tone) in enumerate(traits):
            texts = {"prompt": f"Question {seed}-{who}-{at}", "response": "An answer.", "annotator": name}
            rows.append(
                texts | {"depth": depth, "tone": tone, "rating": float(given[at]), "truth": [truth[at]]}
            )
    return rows


def read(rows):
    feedback = read_feedback(rows, features=["depth", "tone"], axes=["rating"])
    return describe(feedback, torch.from_numpy(np.hstack([*feedback.features.values()]))), feedback


def unexplained(expected, rows):
    truth = np.array([row["truth"][0] for row in rows])
    return np.square(np.asarray(expected) - truth).mean() / truth.var()


def predicted(run, rows):
    return [row["axes"]["rating"] for row in hetrlhf.score(run, rows)]


@pytest.mark.parametrize("votes", [False, True])
def test_the_head_expects_what_each_person_gives_and_orders_texts_as_surely(votes):
    head = fit_bayesian_head(*read(rated(range(10), 120, camps=True, votes=votes)))
    representation, new = read(rows := rated(range(10), 150, 1, camps=True, votes=votes))
    item, member = torch.from_numpy(new.items[:, 0]), torch.from_numpy(new.annotator)
    assert unexplained(head.expected_ratings(representation, item, member)[:, 0], rows) < 0.1
    pairs = compared(new)
    chance = head.win_probability(
        representation, *map(torch.from_numpy, (pairs.items, pairs.annotator))
    ).numpy()
    right = (chance > 0.5) == pairs.values[:, 0]
    assert np.maximum(chance, 1 - chance).mean() == pytest.approx(right.mean(), abs=0.03)


def test_harsh_narrow_and_noisy_raters_are_named_and_do_not_disagree(monkeypatch):
    monkeypatch.setattr("hetrlhf.analysis.verdict._SECOND_EFFORT", 1)
    representation, feedback = read(rated(range(10), 60))
    verdict = examine(representation, feedback, models=("noise",))[0]
    assert verdict.finding in ("noisy", "unclear") and verdict.p > 0.1  # one table in five gives a hint
    found = rater_habits(fit_bayesian_head(representation, feedback), representation, feedback)
    assert found["habits"] == {"harsh": [HARSH], "narrow": [NARROW], "wide": [NOISY], "noisy": [NOISY]}
    offsets = {name: own["offset"] for name, own in found["raters"].items()}
    assert offsets[HARSH] - offsets["p1"] == pytest.approx(-25, abs=3)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ratings")
    data = tiny.write_rows(folder / "rows.jsonl", rated(range(8), 50, camps=True) + rated([20], 1))
    arguments = ["compare", str(data), "--backbone=none", "--features=depth,tone", f"--out={folder}/out"]
    assert main(arguments) == 0
    return folder / "out"


def test_compare_tells_a_taste_from_a_habit(result):
    results = json.loads((result / "results.json").read_text())
    assert results["finding"] == "disagree" and results["habits"]["harsh"] == [HARSH]
    clusters = results["annotator_clusters"]
    assert clusters[HARSH] == clusters["p6"] != clusters["p1"] == clusters["p3"]
    assert results["models"]["shared"]["r_squared"] > results["models"]["noise"]["r_squared"]
    assert results["models"]["noise"]["r_squared"] > results["models"]["pooled"]["r_squared"]
    assert f"Harsher than the rest: {HARSH}." in (result / "report.html").read_text()


def test_score_and_evaluate_are_in_the_tables_units(result):
    new = rated(range(8), 40, 1, camps=True)
    expected = predicted(result / "best", new)
    assert unexplained(expected, new) < 0.1
    given, metrics = np.array([row["rating"] for row in new]), hetrlhf.evaluate(result / "best", new)
    explained = 1 - np.square(given - expected).mean() / given.var()
    assert metrics["axes"]["rating"]["r_squared"] == pytest.approx(explained, abs=1e-4)
    assert metrics["records"] == len(new) and metrics["accuracy"] > 0.75


def test_a_newcomer_brings_an_offset_and_a_taste(result, tmp_path):
    def lenient(seed):
        rows = rated([11], 25, seed, camps=True)
        return [row | {"rating": row["rating"] + 12, "truth": [row["truth"][0] + 12]} for row in rows]

    known, new, run = rated(range(8), 2, 3), lenient(2), result / "best"
    hetrlhf.adapt(run, lenient(1), tmp_path / "run")
    assert unexplained(predicted(tmp_path / "run", new), new) < 0.15
    assert unexplained(predicted(run, new), new) > 0.5
    assert predicted(tmp_path / "run", known) == pytest.approx(predicted(run, known))
    one = hetrlhf.adapt(run, [new[0] | {"rating": 5}])
    assert predicted(one, new[1:2])[0] < predicted(run, new[1:2])[0]
    with pytest.raises(InputError, match="convert them to its scale"):
        hetrlhf.adapt(run, [row | {"rating": 10 * row["rating"]} for row in new])


def test_a_rated_run_asks_for_comparisons_and_learns_from_them(result):
    pool = [row | {"prompt": "One question", "response": row["prompt"]} for row in rated([11], 30, 1, True)]
    asked = hetrlhf.ask(result / "best", pool, "p11", 10)
    worth = [[row[f"depth_{side}"] - 1.5 * row[f"tone_{side}"] for side in "ab"] for row in asked]
    answers = [row | {"choice": "a" if a > b else "b"} for row, (a, b) in zip(asked, worth, strict=True)]
    adapted = hetrlhf.adapt(result / "best", answers)
    assert hetrlhf.evaluate(adapted, rated([11], 60, 2, camps=True))["accuracy"] > 0.8
    # One low rating gives an offset, and the comparisons still give the taste.
    both, new = (
        hetrlhf.adapt(adapted, [pool[0] | {"rating": pool[0]["rating"] - 40}]),
        rated([11], 60, 2, True),
    )
    assert hetrlhf.evaluate(both, new)["accuracy"] > 0.8
    assert np.mean(predicted(both, new)) < np.mean(predicted(adapted, new)) - 3


def test_people_come_back_and_leave_with_their_offsets(result, tmp_path):
    run, first, more = result / "best", rated([11], 6, 1), rated([0, 11], 3, 2)
    new = rated([0, 1, 11], 20, 3, camps=True)
    at_once = predicted(hetrlhf.adapt(run, first + more), new)
    hetrlhf.adapt(run, first, tmp_path / "first")
    later = hetrlhf.adapt(tmp_path / "first", more)
    assert predicted(later, new) == pytest.approx(at_once, abs=1e-2)
    assert at_once[:40] == pytest.approx(predicted(run, new[:40]), abs=3)
    hetrlhf.forget(later, HARSH, tmp_path / "left")
    assert predicted(tmp_path / "left", new[20:]) == pytest.approx(at_once[20:], abs=1e-2)
    assert predicted(tmp_path / "left", new[:1]) == predicted(run, [new[0] | {"annotator": None}])


@pytest.mark.parametrize(
    ("config", "backbone", "settings", "most"),
    [
        ("shared", "trained", {}, 0.1),
        ("shared", "none", {"model__estimator": "plain"}, 0.15),
        ("clustered", "none", {}, 0.4),
        ("pooled", "none", {}, 0.85),
    ],
)
def test_fit_learns_ratings(config, backbone, settings, most, tiny_model, tmp_path):
    rows, new = rated(range(8), 50, camps=True), rated(range(8), 20, 1, camps=True)
    name = tiny_model() if backbone == "trained" else backbone
    result = tiny.fit(config, name, rows, tmp_path, data__features=["depth", "tone"], **settings)
    assert result.metrics["validation"]["axes"]["rating"]["correlation"] > 0.3
    assert unexplained(predicted(tmp_path, new), new) < most
    lone = rated([30], 1)
    assert np.isfinite(predicted(hetrlhf.adapt(tmp_path, lone), lone)).all()
    assert len(hetrlhf.score(tmp_path, new[:2], alpha=-1, interval=0.9)) == 2


def test_ppo_follows_each_person_of_a_run_of_ratings(tmp_path):
    """One person gives a star for each `a`, and the other for each `b`."""
    language, generator = words.build(tmp_path / "words"), np.random.default_rng(0)
    texts = [" ".join(generator.choice([*"abcd"], 1 + at % 3)) for at in range(60)]
    rows = [
        {"prompt": "e", "response": text, "annotator": who, "rating": 1 + text.count(who)}
        for text in texts
        for who in "ab"
    ]
    settings = {"model__backbone__frozen": 1, "data__validation_share": 0}
    reward = tiny.fit("shared", language, rows, tmp_path / "reward", **settings).run_dir
    settings = {
        "model__reward__run": reward,
        "model__reward__member": "b",
        "model__rollout__max_new_tokens": 3,
    }
    settings |= {
        "model__backbone__frozen": 0,
        "model__optimizer__learning_rate": 0.003,
        "trainer__max_epochs": 12,
    }
    policy = tiny.fit("ppo", language, [{"prompt": "e"}], tmp_path / "policy", **settings).run_dir
    before, after = (
        " ".join(
            line["response"] for line in hetrlhf.generate(run, [{"prompt": "e"}] * 100, max_new_tokens=3)
        )
        for run in (language, policy)
    )
    assert after.count("b") > 1.5 * before.count("b") and after.count("a") < before.count("a")


def test_a_peer_learns_the_ratings_themselves():
    representation, feedback = read(rated(range(1, 4), 60, camps=True))
    representation = replace(representation, features=pad(representation.features, (0, 1), value=3))
    head = Extras({"lore": partial(LoRe, ridge=0.001)}).fitted("lore", representation, feedback, 0)
    expected = head.expected_ratings(
        representation, *map(torch.from_numpy, (feedback.items[:, 0], feedback.annotator))
    )
    assert unexplained(expected[:, 0].detach(), rated(range(1, 4), 60, camps=True)) < 0.3


def test_lone_ratings_are_compared_across_prompts_and_never_across_people():
    votes = [("a", "p", 1), ("a", "p", 0), ("a", "q", 1), ("a", "r", 0), ("b", "p", 0), ("c", "s", 1)]
    rows = [
        {"annotator": a, "prompt": p, "response": str(at), "rating": x} for at, (a, p, x) in enumerate(votes)
    ]
    pairs = compared(feedback := read_feedback(rows))
    assert sorted(np.where(pairs.values, pairs.items, pairs.items[:, ::-1]).tolist()) == [[0, 1], [2, 3]]
    assert not len(compared(replace(feedback, annotator=np.arange(6))))
