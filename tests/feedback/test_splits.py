from collections import Counter

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from hetrlhf import InputError
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import TEST, TRAIN, VALIDATION
from hetrlhf.feedback.simulate import TRAITS, Simulation, simulate
from hetrlhf.feedback.splits import assign_splits, folds, top_annotators
from tests.tiny import simulated_rows


def votes_of(feedback):
    return {
        (who, item) for who, items in zip(feedback.annotator, feedback.items, strict=True) for item in items
    }


def test_many_prompts_are_split_by_prompt():
    feedback = assign_splits(read_feedback(simulated_rows(None, labels=200, prompts=50)), 0.2)
    training, validation = (set(feedback.part(split).prompt) for split in (TRAIN, VALIDATION))
    assert (len(training), len(validation), training & validation) == (40, 10, set())


def test_few_prompts_are_split_by_judgment():
    feedback = assign_splits(read_feedback(simulated_rows(None, labels=100, prompts=2, responses=16)), 0.2)
    assert len(feedback) == 400
    assert set(feedback.part(VALIDATION).prompt) == {0, 1}
    assert len(feedback.part(VALIDATION)) == pytest.approx(80, abs=15)


def test_pairs_made_from_votes_never_share_a_vote_across_the_split():
    rows = [
        {"prompt": "p", "chosen": f"yes {agreed}", "rejected": f"no {disagreed}", "annotator": who}
        for who in range(10)
        for agreed in range(8)
        for disagreed in range(8)
    ]
    feedback = read_feedback(rows)
    for training, held_out in folds(feedback, 3):
        assert held_out.any()
        assert not votes_of(feedback.select(training)) & votes_of(feedback.select(held_out))
    split = assign_splits(feedback, 0.3)
    assert f"{len(rows) - len(split)} are left out" in split.notes[-1]


def test_named_splits_are_kept_and_test_rows_never_move():
    rows = simulated_rows()
    assert (assign_splits(read_feedback(rows[:2]), 0.5).split == TRAIN).all()
    tested = [row | {"split": "test"} for row in rows[:7]]
    feedback = assign_splits(read_feedback(tested + [row | {"split": "valid1"} for row in rows]), 0.2)
    assert np.flatnonzero(feedback.split == TEST).tolist() == list(range(7))
    with pytest.raises(InputError, match="test rows never train"):
        assign_splits(read_feedback(tested), 0.2)


def test_top_annotators_are_ranked_in_training_and_balanced_in_both_splits():
    counts = {"train": {"a": 9, "b": 6, "c": 5}, "validation": {"a": 2, "b": 4, "c": 30}}
    rows = [
        {"prompt": "p", "chosen": "x", "rejected": "y", "annotator": who, "split": split}
        for split, each in counts.items()
        for who, count in each.items()
        for _ in range(count)
    ]
    kept = top_annotators(read_feedback(rows), 2, balanced=True)
    found = Counter(
        (kept.annotators[who], split) for who, split in zip(kept.annotator, kept.split, strict=True)
    )
    assert found == {("a", TRAIN): 6, ("b", TRAIN): 6, ("a", VALIDATION): 2, ("b", VALIDATION): 2}


def test_simulated_choices_follow_the_stated_heads_and_noise():
    simulated = simulate(Simulation(annotators=1, clusters=1, labels=40_000, rank=3, noise=2.0))
    traits = [[1 if high in text else -1 for _, high in TRAITS[:3]] for text in simulated.feedback.responses]
    differences = -np.diff(np.array(traits)[simulated.feedback.items], axis=1)[:, 0]
    fitted = LogisticRegression(fit_intercept=False, C=1e6)
    fitted.fit(np.vstack([differences, -differences]), [1] * 40_000 + [0] * 40_000)
    np.testing.assert_allclose(fitted.coef_[0], simulated.heads[0] / 2, atol=0.03)
    np.testing.assert_allclose(
        simulated.true_rewards(simulated.feedback.responses), traits @ simulated.heads.T
    )
