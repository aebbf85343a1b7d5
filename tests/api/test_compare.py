"""`compare`, and `adapt` and `ask` on what it leaves, through a tiny backbone on simulated annotators."""

import json
import shutil

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

import hetrlhf
from hetrlhf.api.encoders import default_backbone
from hetrlhf.cli.main import main
from hetrlhf.errors import InputError
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.simulate import Simulation, simulate
from hetrlhf.models.bayesian import fit_bayesian_head
from hetrlhf.models.linear_head import LinearHead
from hetrlhf.models.reward import RewardModel
from hetrlhf.runs.folder import save
from tests import tiny

pytestmark = pytest.mark.short_chains

MARKUP = '<img src=x onerror="document.title=1"></td><script>document.title=1</script>{{ 7*7 }}'
SIMULATED = simulate(Simulation(annotators=18, labels=30, clusters=2, rank=3, noise=0.3, prompts=30))
ROWS = [
    {
        name: value + (MARKUP if name in ("annotator", "prompt") else " <b>&amp;")
        for name, value in row.items()
    }
    for row in SIMULATED.rows
]
KNOWN, NEW = ROWS[: 16 * 30], ROWS[16 * 30 :]


@pytest.fixture(scope="module")
def out(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    secret = {"prompt": "p", "chosen": "a", "rejected": "b", "annotator": "only in test", "split": "test"}
    data = tiny.write_rows(folder / "data.jsonl", [*(row | {"split": "train"} for row in KNOWN), secret])
    people = [
        {"annotator": row["annotator"], "team": f"{at % 2}{MARKUP}"} for at, row in enumerate(KNOWN[::30])
    ]
    attributes = tiny.write_rows(folder / "people.jsonl", people)
    given = [data, "--backbone", tiny_model("bert"), "--out", folder / "out", "--attributes", attributes]
    assert main(["compare", *map(str, given)]) == 0
    return folder / "out"


@pytest.fixture(scope="module", params=["best", "bayesian", "plain"])
def run(request, out, tmp_path_factory):
    """A clustered run, and runs with a head for each annotator."""
    best = hetrlhf.load(out / "best")
    assert best.member_kind == "cluster"
    if request.param == "best":
        return out / "best"
    feedback = read_feedback(KNOWN)
    representation = best.backbone.represent(feedback)
    if request.param == "bayesian":
        head = fit_bayesian_head(representation, feedback)
    else:
        torch.manual_seed(0)
        head = LinearHead(best.backbone.width, 16, projection=3, ridge=0.01)
        head.fit(representation, feedback, torch.from_numpy(feedback.annotator))
    places = {name: at for at, name in enumerate(feedback.annotators)}
    model = RewardModel(best.backbone, head, "annotator", feedback.annotators, places, best.clusters)
    model.summarise(representation, feedback)
    save(model, folder := tmp_path_factory.mktemp("run"))
    return folder


def test_it_finds_the_planted_groups_and_leaves_the_test_rows_alone(out):
    results = json.loads((out / "results.json").read_text())
    assert (results["heterogeneous"], results["clusters"]) == (True, 2)
    assert adjusted_rand_score(SIMULATED.cluster[:16], list(results["annotator_clusters"].values())) == 1
    assert results["validation"] == {"measures": "new text", "folds": 5, "comparisons": len(KNOWN)}
    accuracy = {name: model["accuracy"] for name, model in results["models"].items()}
    assert results["accuracy"]["new_text"]["personal"] == accuracy["shared"]
    for figures in results["accuracy"].values():
        assert figures["personal"] > figures["pooled"] + 0.05
    assert results["models"]["shared"]["accuracy_gain"]["low"] > 0
    assert accuracy["shuffled"] == pytest.approx(accuracy["pooled"], abs=0.03)
    assert sorted(results["cluster_attributes"]["team"].values()) == [[0, 8], [8, 0]]
    assert "Left out 1 records that are test rows" in results["notes"][0]
    assert "only in test" not in hetrlhf.load(out / "best").annotators
    for cluster, texts in enumerate(results["cluster_texts"]):
        planted = SIMULATED.cluster[list(results["annotator_clusters"].values()).index(cluster)]
        truth = SIMULATED.true_rewards([text["response"] for text in texts])
        assert (truth[:, planted] - truth[:, 1 - planted]).mean() > 0.5


def test_the_report_shows_markup_as_text_and_loads_nothing(out):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        # Without the page's own policy, so that it is the escaping that is tested.
        page = driver.chromium.launch(executable_path=chromium).new_page(bypass_csp=True)
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := (out / "report.html").as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [address]
        assert page.title() == "Do the annotators disagree?"
        assert page.locator("h1").inner_text() == "Your annotators disagree systematically."
        assert page.locator("script, .text *").count() == 0
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
        for section in ("clusters", "attributes", "divisive", "worst"):
            assert "<img src=x" in page.locator(f"#{section}").inner_text()
        page.set_viewport_size({"width": 380, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 380


@pytest.mark.parametrize(
    ("rows", "finding"),
    [
        (KNOWN[:30], "one_annotator"),
        ([row | {"annotator": None} for row in KNOWN[:10]], "one_annotator"),
        (KNOWN[:1], "one_annotator"),
        ([row | {"annotator": index} for index, row in enumerate(KNOWN[:25])], "single_labels"),
        (KNOWN[26:34], "too_few_rows"),
    ],
)
def test_data_that_cannot_tell_gets_a_verdict_that_says_so(rows, finding, tiny_model, tmp_path):
    results = hetrlhf.compare(rows, tiny_model("bert"), tmp_path / "out")
    assert (results["finding"], results["heterogeneous"], results["clusters"]) == (finding, False, 1)
    assert "Cannot tell" in (tmp_path / "out" / "report.html").read_text()
    assert np.isfinite([row["probability"] for row in hetrlhf.score(tmp_path / "out" / "best", rows)]).all()
    assert NEW[0]["annotator"] in hetrlhf.adapt(tmp_path / "out" / "best", NEW).annotators


@pytest.mark.parametrize("estimator", ["bayesian", "plain"])
def test_a_newcomer_to_a_pooled_run_gets_a_head_only_by_differing(estimator, tiny_model, tmp_path):
    people = simulate(Simulation(annotators=24, labels=60, clusters=2, noise=0.2))
    camps = [[row for row in people.rows if int(row["annotator"][-3:]) % 2 == camp] for camp in (0, 1)]
    known, agreeing, dissenting = camps[0][:480], camps[0][480:], camps[1][:120]
    data = tiny.write_rows(tmp_path / "known.jsonl", [row | {"split": "train"} for row in known])
    settings = {"model__backbone__frozen": 1, "model__estimator": estimator}
    pooled = tiny.fit("pooled", tiny_model("bert"), data, tmp_path / "run", **settings).model
    assert len(hetrlhf.ask(tmp_path / "run", agreeing, "new", 5)) == 5

    hetrlhf.adapt(tmp_path / "run", agreeing + dissenting[::2] + dissenting[1::4], tmp_path / "adapted")
    adapted = hetrlhf.load(tmp_path / "adapted")
    assert adapted.members == ["everyone", "simulated-001", "simulated-003"]
    assert adapted.member_weights().tolist() == pytest.approx([12 / 14, 1 / 14, 1 / 14])
    others = [*known[::50], known[0] | {"annotator": "a stranger"}]
    for old, new in zip(hetrlhf.score(pooled, others), hetrlhf.score(adapted, others), strict=True):
        assert new == pytest.approx(old, abs=1e-4)
    alike = [model.score("p", ["a", "b"], "simulated-016") for model in (pooled, adapted)]
    torch.testing.assert_close(*alike, atol=1e-4, rtol=0)
    before, after = (hetrlhf.evaluate(each, dissenting[3::4])["log_loss"] for each in (pooled, adapted))
    assert after < before - 0.3
    assert np.isfinite(hetrlhf.score(adapted, others, alpha=-1, interval=0.9)[0]["chosen_interval"]).all()
    later = hetrlhf.adapt(adapted, [row | {"annotator": "later"} for row in agreeing[:60]])
    assert (later.annotators["later"], later.members) == (0, adapted.members)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([row | {"split": "test"} for row in NEW], "are test rows"),
        ([row | {"rejected": row["chosen"]} for row in NEW], "two different responses"),
        ([{"prompt": "p", "response": "r"}], "compare needs comparisons"),
    ],
)
def test_bad_input_is_refused_before_the_backbone_loads(rows, cause, out, tmp_path):
    with pytest.raises(InputError, match=cause):
        hetrlhf.compare(rows, "no backbone", tmp_path / "out")
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="never overwritten"):
        hetrlhf.compare(NEW, "no backbone", out)


def test_adapt_learns_newcomers_and_changes_nobody_else(run, tmp_path):
    labelled, unlabelled = NEW[:15] + NEW[30:45], NEW[15:30] + NEW[45:]
    data = tiny.write_rows(tmp_path / "new.jsonl", labelled + KNOWN[:5])
    assert main(["adapt", str(run), str(data), "--out", str(tmp_path / "adapted")]) == 0
    before, after = hetrlhf.load(run), hetrlhf.load(tmp_path / "adapted")
    others = [*KNOWN[::7], NEW[0] | {"annotator": "a stranger"}]
    for old, new in zip(hetrlhf.score(before, others), hetrlhf.score(after, others), strict=True):
        assert new == pytest.approx(old, abs=1e-5)
    assert (
        hetrlhf.evaluate(after, unlabelled)["log_loss"]
        < hetrlhf.evaluate(before, unlabelled)["log_loss"] - 0.1
    )
    names = [row["annotator"] for row in ROWS[::30]]
    assert adjusted_rand_score(SIMULATED.cluster, [after.clusters[name] for name in names]) == 1

    again = hetrlhf.adapt(after, [row | {"annotator": "later"} for row in labelled[:15]])
    assert "later" in again.annotators and "later" not in after.annotators
    torch.testing.assert_close(
        again.score("p", ["a", "b"], "later"), after.score("p", ["a", "b"], names[16]), atol=0.5, rtol=0.5
    )


def test_ask_picks_what_divides_people_and_its_rows_feed_adapt(run, tmp_path):
    responses = [
        {"prompt": row["prompt"], "response": row[side]} for row in NEW for side in ("chosen", "rejected")
    ]
    data, asked = tiny.write_rows(tmp_path / "pool.jsonl", responses), tmp_path / "asked.jsonl"
    assert main(["ask", str(run), str(data), "--annotator", "new", "-n", "4", "--out", str(asked)]) == 0
    rows = [json.loads(line) for line in asked.read_text().splitlines()]
    assert len({(row["prompt"], row["response_a"], row["response_b"]) for row in rows}) == 4
    first, second = (
        SIMULATED.true_rewards([row[side] for row in rows]) for side in ("response_a", "response_b")
    )
    assert ((first - second)[:, 0] * (first - second)[:, 1] < 0).all()
    answers = [
        row | {"choice": "a" if lead > 0 else "b"}
        for row, lead in zip(rows, (first - second)[:, 1], strict=True)
    ]
    clusters = hetrlhf.adapt(run, answers).clusters
    assert clusters["new"] == clusters[KNOWN[30]["annotator"]]


def test_ask_leaves_out_what_that_annotator_has_answered(out):
    def pairs(rows):
        return {frozenset((row["response_a"], row["response_b"])) for row in rows}

    responses = [{"prompt": "p", "response": text} for text in ("Walk.", "Fly.", "Take the train.")]
    answers = [row | {"choice": "a"} for row in hetrlhf.ask(out / "best", responses, "new", 3)]
    model = hetrlhf.adapt(out / "best", answers[:2])
    assert pairs(hetrlhf.ask(model, responses, "new", 3)) == pairs(answers[2:])
    assert pairs(hetrlhf.ask(model, responses, "another", 3)) == pairs(answers)
    with pytest.raises(InputError, match="answer to every pair already"):
        hetrlhf.ask(model, answers[:2], "new")


def test_ask_does_not_read_labels_and_refuses_nonsense(out):
    model = hetrlhf.load(out / "best")
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in NEW]
    unlabelled = [
        {"prompt": row["prompt"], "response_a": row["chosen"], "response_b": row["rejected"]} for row in NEW
    ]
    first, *others = (hetrlhf.ask(model, rows, "new", 1)[0] for rows in (NEW, flipped, unlabelled))
    assert others == [first | {"information": pytest.approx(first["information"], rel=1e-3)}] * 2
    with pytest.raises(InputError, match="at least 1 question"):
        hetrlhf.ask(model, NEW, "new", 0)
    with pytest.raises(InputError, match="no pair to ask"):
        hetrlhf.ask(model, [{"prompt": "p", "response": "alone"}], "new")


def test_rankings_and_conversations_go_through_compare_ask_and_adapt(tiny_model, tmp_path):
    def rankings(people):
        return [
            {
                "prompt": [{"role": "user", "content": f"trip {prompt}"}],
                "response": "walk " * size,
                "annotator": person,
                "rank": size if person % 2 else -size,
            }
            for person in people
            for prompt in range(6)
            for size in (1, 3, 9)
        ]

    results = hetrlhf.compare(rankings(range(6)), tiny_model("bert"), tmp_path / "out")
    assert (results["heterogeneous"], results["clusters"]) == (True, 2)
    assert results["validation"]["measures"] == "new judgments of known text"
    prompt = rankings([7])[0]["prompt"]
    model = hetrlhf.adapt(tmp_path / "out" / "best", rankings([7, 8]))
    texts = ["walk " * size for size in (1, 9)]
    assert [int(model.score(prompt, texts, person).argmax()) for person in ("7", "8")] == [0, 1]
    assert hetrlhf.ask(model, rankings([7])[:3], "9", 1)[0]["prompt"] == prompt


def test_votes_given_as_ranks_are_many_labels(tiny_model):
    rows = [
        {"prompt": "p", "response": f"view {at}", "annotator": who, "rank": 1 + (at + who) % 2}
        for who in range(12)
        for at in range(30)
    ]
    results = hetrlhf.compare(rows, tiny_model("bert"))
    assert (results["finding"], results["clusters"]) == ("disagree", 2)


def test_responses_that_encode_alike_get_no_comfort_and_no_traceback(tiny_model, tmp_path):
    body = "walk " * 100
    rows = [
        {"prompt": f"p{at}", "chosen": body + "a" * (at % 2), "rejected": body + "b", "annotator": at % 6}
        for at in range(400)
    ]
    results = hetrlhf.compare(rows, tiny_model("gpt2"), tmp_path / "out")
    assert (results["finding"], results["unclear_because"]) == ("unclear", "unreadable")
    assert "cannot read" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("text", "multilingual"),
    [("Caf\xe9 with \u03b1 = 2", False), ("\u5496\u5561", True), ("Try \u0e01\u0e32\u0e41\u0e1f", True)],
)
def test_the_default_backbone_knows_the_script(text, multilingual):
    for column in ("prompt", "chosen"):
        feedback = read_feedback([{"prompt": "p", "chosen": "a", "rejected": "b"} | {column: text}])
        assert ("multilingual" in default_backbone(feedback)) == multilingual


@pytest.mark.parametrize(("texts", "encoder"), [(20, "mpnet"), (3000, "MiniLM")])
def test_the_default_backbone_is_the_strong_one_where_that_is_quick_enough(texts, encoder):
    rows = [{"prompt": "p", "response": f"{at % texts:0100}", "rating": at} for at in range(3000)]
    assert encoder in default_backbone(read_feedback(rows))
