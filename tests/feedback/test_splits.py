from collections import Counter
from itertools import compress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from hetrlhf import InputError
from hetrlhf.feedback.identity import canonical, prompt_groups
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
    assert set(feedback.part(VALIDATION).prompt) == {0, 1}
    assert not votes_of(feedback.part(TRAIN)) & votes_of(feedback.part(VALIDATION))


def test_no_row_is_lost_where_no_judgment_is_used_twice():
    rows = [
        {"prompt": "p", "chosen": f"a{at}", "rejected": f"b{at}", "annotator": who}
        for who in range(8)
        for at in range(10)
    ]
    feedback = assign_splits(read_feedback(rows), 0.2)
    assert np.bincount(feedback.part(VALIDATION).annotator).tolist() == [2] * 8
    assert len(feedback) == 80


DISGUISES = [
    str,
    str.upper,
    "{} ".format,
    "{}.".format,
    lambda text: text.replace("\xe9", "e\u0301"),
    "\xa0".join,
]


@given(
    records=st.lists(
        st.tuples(*(st.integers(0, most) for most in (3, 30, 5, 5, 5, 5))), min_size=1, max_size=150
    ),
    prompts=st.sampled_from([1, 4, 31]),
    unit=st.sampled_from([None, "prompt", "response", "judgment", "annotator"]),
)
def test_no_fold_shares_a_judgment_however_its_texts_are_written(records, prompts, unit):
    rows = [
        {"prompt": DISGUISES[how](f"caf\xe9 {prompt % prompts}"), "annotator": who}
        | {"chosen": DISGUISES[also](f"th\xe9 {first}"), "rejected": f"th\xe9 {second}"}
        for who, prompt, first, second, how, also in records
    ]

    def judged(mask):
        return {
            (who, p % prompts, text) for who, p, *texts, _, _ in compress(records, mask) for text in texts
        }

    times_held = 0
    for training, held_out in folds(read_feedback(rows), 3, unit=unit):
        assert not judged(training) & judged(held_out)
        times_held += held_out.astype(int)
    assert times_held.max() == 1


@pytest.mark.parametrize("prompts", [1, 60])
def test_an_export_repeated_under_reworded_prompts_stays_with_its_original(prompts):
    rows = [
        {"prompt": f"p{at % prompts}", "chosen": f"a{at}", "rejected": f"b{at}", "annotator": at % 3}
        for at in range(60)
    ]
    feedback = read_feedback(rows + [row | {"prompt": "Question: " + row["prompt"]} for row in rows])
    for training, held_out in folds(feedback, 3):
        assert (
            held_out.any()
            and (training[:60] == training[60:]).all()
            and (held_out[:60] == held_out[60:]).all()
        )
    stock = read_feedback([row | {"chosen": "Yes", "rejected": "No"} for row in rows])
    assert len(set(prompt_groups(stock))) == prompts


def test_texts_that_mean_different_things_stay_apart():
    texts = ["x = 1", "x == 1", "1.5", "15", "-15", "C", "C++", "Yes", "No", "\u5496\u5561", "\u5564\u9152"]
    assert len(set(map(canonical, texts))) == len(texts)
    assert canonical((("user", "It\u2019s  here."),)) == canonical("it's here")


def test_a_long_ranking_gives_pairs_in_step_with_its_length():
    rows = [{"prompt": "p", "response": str(at), "annotator": "a", "rank": at} for at in range(7000)]
    pairs = read_feedback(rows).pairs()
    assert np.bincount(pairs.items.ravel()).tolist() == [16] * 7000
    assert len(np.unique(np.sort(pairs.items), axis=0)) == len(pairs)
    assert ((pairs.items[:, 0] < pairs.items[:, 1]) == pairs.values[:, 0]).all()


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
