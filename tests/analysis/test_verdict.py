"""Tables of simulated annotators that are built to fool the verdict. Texts are read as bags of words."""

import importlib.util
import re
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from hetrlhf.analysis.findings import findings
from hetrlhf.analysis.reversals import reversal_score
from hetrlhf.analysis.study import run_study
from hetrlhf.analysis.validation import PEERS, HeldOut
from hetrlhf.analysis.verdict import examine
from hetrlhf.analysis.words import in_words
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.backbone import describe

pytestmark = pytest.mark.short_chains(final=100)

_SPEC = importlib.util.spec_from_file_location(
    "worlds", Path(__file__).parents[2] / "benchmarks/verdicts/worlds.py"
)
worlds = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(worlds)


@pytest.fixture(autouse=True)
def _short_second_look(monkeypatch):
    monkeypatch.setattr("hetrlhf.analysis.verdict._SECOND_EFFORT", 1)


def bag(text):
    words = re.findall(r"[^\W\d]+", str(text).lower()) or [""]
    return np.mean([np.random.default_rng(zlib.crc32(word.encode())).normal(size=40) for word in words], 0)


def read(rows, prompts=True):
    feedback = read_feedback(rows).pairs()
    responses, asked = (
        torch.tensor(np.stack(list(map(bag, each)))).float()
        for each in (feedback.responses, feedback.prompts)
    )
    representation = describe(feedback, responses, asked[feedback.item_prompt])
    return (
        representation if prompts else replace(representation, prompt=0 * representation.prompt + 1)
    ), feedback


def verdict_on(rows, **options):
    return examine(*read(rows, **options), models=("noise",))[0]


@pytest.mark.parametrize("kind", ["stars", "votes", "rankings", "ranked_votes", "exported_twice"])
def test_one_taste_is_not_disagreement_however_it_is_written(kind):
    world = worlds.OneTaste(1, many_prompts=kind == "exported_twice", uneven=False)
    assert verdict_on(getattr(world, kind)()).finding != "disagree"


def by_topic(topic_of, responses_recur=False):
    """Everyone likes tea with breakfast and wine at parties."""
    rows = []
    for at in range(400):
        who, topic = at % 16, topic_of(at)
        prompt = ("Breakfast at home", "A party outside")[topic] + f" {at // 32 if responses_recur else at}"
        liked = (f"tea {at // 32}", f"wine {at // 32}")[:: 1 if topic == (at % 11 == 0) else -1]
        rows.append({"prompt": prompt, "chosen": liked[0], "rejected": liked[1], "annotator": who})
    return rows


def test_teams_with_different_topics_get_neither_disagreement_nor_comfort():
    verdict = verdict_on(by_topic(lambda at: at % 2))
    assert (verdict.finding, verdict.doubt) == ("unclear", "prompts")
    assert verdict_on(by_topic(lambda at: at // 16 % 2)).finding == "agree"


def test_topics_that_the_backbone_cannot_see_are_caught_by_who_shared_a_prompt():
    assert verdict_on(by_topic(lambda at: at % 2, responses_recur=True), prompts=False).finding == "unclear"


@pytest.mark.parametrize("by_prompt", [False, True])
def test_two_camps_are_found(by_prompt):
    verdict, (held,) = examine(*read(worlds.camps(0, "English", by_prompt)), models=("noise",))
    assert verdict.finding == "disagree" and held.correct("shared").mean() > 0.85


def test_camps_over_texts_that_no_feature_describes_are_found():
    sides = np.random.default_rng(0).integers(2, size=60)
    rows = [
        {
            "prompt": f"p {at}",
            "chosen": f"r {at} {(side + who) % 2}",
            "rejected": f"r {at} {1 - (side + who) % 2}",
            "annotator": who,
        }
        for at, side in enumerate(sides)
        for who in range(8)
    ]
    assert verdict_on(rows).finding == "disagree"


def test_two_dissenters_in_forty_are_named():
    verdict = verdict_on(worlds.camps(0, "English", False, people=40, dissenters=2))
    assert verdict.finding == "disagree" and sorted(verdict.minority) == [0, 1]


def test_those_who_always_take_one_side_are_named_and_are_no_camp():
    representation, feedback = read(worlds.OneTaste(0, many_prompts=False, uneven=False).sides())
    study = run_study(representation, feedback)
    results = study.results() | findings(study)
    assert not results["heterogeneous"]
    assert (
        {"p0", "p1", "p2", "p3"}
        <= {row["annotator"] for row in results["side_leaners"]}
        <= {f"p{at}" for at in range(5)}
    )
    assert any("Leaning to one side" in sentence and "p3" in sentence for sentence in in_words(results))


def as_sides(rows, first_of):
    return [
        {"prompt": row["prompt"], "annotator": row["annotator"], "choice": "ab"[first != row["chosen"]]}
        | {"response_a": first, "response_b": row["rejected"] if first == row["chosen"] else row["chosen"]}
        for row in rows
        for first in [first_of(row)]
    ]


def test_a_table_with_the_winner_always_first_has_no_sides():
    verdict = verdict_on(as_sides(worlds.camps(0, "English", False), lambda row: row["chosen"]))
    assert (verdict.finding, verdict.leaning) == ("disagree", [])


def test_a_taste_that_is_always_on_one_side_cannot_be_told_from_a_lean():
    rows = worlds.camps(0, "English", False)
    rows = as_sides(rows, lambda row: row["chosen" if "tea" in row["chosen"] else "rejected"])
    verdict = verdict_on([row | {"choice": "ab"[int(row["annotator"][1:]) < 10]} for row in rows])
    assert (verdict.finding, verdict.doubt) == ("unclear", "sides")


def test_agreement_has_to_be_earned():
    rows = worlds.camps(0, "English", False, people=30, dissenters=0)
    assert verdict_on(rows).finding == "agree"
    few = verdict_on(rows[:90])
    assert (few.finding, few.doubt) == ("unclear", "few_labels")
    assert verdict_on(rows[: 90 + 2 * few.more_labels]).finding == "agree"
    flips = np.random.default_rng(0).integers(2, size=len(rows))
    coins = [
        row | ({"chosen": row["rejected"], "rejected": row["chosen"]} if flip else {})
        for row, flip in zip(rows, flips, strict=True)
    ]
    assert verdict_on(coins).finding == "unclear"


def test_the_reversal_score_by_hand():
    """Of six choices, the personal model contradicts both others on four, and is right on three of them."""
    pairs = read_feedback(
        [{"prompt": "p", "chosen": f"a{at}", "rejected": f"b{at}", "annotator": at} for at in range(6)]
    )
    predictions = {
        "shared": np.array([0.9, 0.9, 0.7, 0.3, 0.9, 0.9]),
        "pooled": np.array([0.4, 0.4, 0.4, 0.6, 0.6, 0.4]),
        PEERS: np.array([0.4, 0.4, 0.4, 0.6, 0.4, np.nan]),
    }
    held = HeldOut(pairs, predictions, np.ones(6, bool), np.ones(6, bool), "judgment", 1)
    expected = (0.4 + 0.4 + 0.2 - 0.2) / (2 * (0.16 + 0.16 + 0.04 + 0.04)) ** 0.5
    assert reversal_score(held, np.zeros(6, bool)) == pytest.approx(expected)
