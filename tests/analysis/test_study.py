from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from hetrlhf.analysis.attributes import make_up, read_attributes
from hetrlhf.analysis.people import look_random
from hetrlhf.analysis.significance import gain_over_annotators, gain_over_judgments
from hetrlhf.analysis.verdict import examine
from hetrlhf.errors import InputError
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.bayesian.baselines import independent, length_only
from hetrlhf.models.bayesian.fit import Training
from hetrlhf.models.likelihood import Likelihood
from tests.populations import population, represent

pytestmark = pytest.mark.short_chains


def examined(representation, feedback):
    verdict, held = examine(representation, feedback, models=("noise",))
    return verdict, held[0]


def table(triples):
    return read_feedback(
        [{"prompt": "p", "annotator": who, "chosen": a, "rejected": b} for who, a, b in triples]
    )


def test_the_test_over_annotators_is_a_t_test_of_their_means():
    pairs = table((f"a{row // 4}", f"x{row}", f"y{row}") for row in range(32))
    gains = np.random.default_rng(0).normal(0.3, size=32)
    ours, means = gain_over_annotators(gains, pairs), gains.reshape(8, 4).mean(1)
    assert ours.p == pytest.approx(stats.ttest_1samp(means, 0, alternative="greater").pvalue)
    assert (ours.low, ours.high) == pytest.approx(tuple(stats.ttest_1samp(means, 0).confidence_interval()))


def test_pairs_that_share_a_vote_count_as_one():
    gains = np.array([1.0, 1, 1, -1, -1, -1])
    apart = table(("a", f"x{row}", f"y{row}") for row in range(6))
    sharing = table(("a", f"x{row // 3}", f"y{row}") for row in range(6))
    assert gain_over_judgments(gains, apart).error == pytest.approx(6**0.5 / 6)
    assert gain_over_judgments(gains, sharing).error == pytest.approx(18**0.5 / 6)


def test_annotators_who_agree_raise_no_alarm():
    simulated, representation = population(clusters=1, noise=1, labels=60)
    assert examined(representation, simulated.feedback)[0].finding == "agree"


def test_random_annotators_are_noise_and_are_named():
    simulated, representation = population(clusters=1, noise=0.1, labels=60)
    feedback, coins = (
        simulated.feedback,
        np.random.default_rng(0).integers(2, size=(len(simulated.feedback), 1)),
    )
    feedback = replace(feedback, values=np.where(feedback.annotator[:, None] < 3, coins, feedback.values))
    verdict, held = examined(representation, feedback)
    assert verdict.finding == "noisy"
    assert set(look_random(held)) == {0, 1, 2}


def test_one_steady_contrarian_is_disagreement_and_is_not_random():
    simulated, representation = population(clusters=1, annotators=6, labels=80)
    feedback = simulated.feedback
    feedback = replace(feedback, values=np.where(feedback.annotator[:, None] == 0, 0.0, 1.0))
    verdict, held = examined(representation, feedback)
    assert verdict.finding == "disagree"
    assert (verdict.minority, len(look_random(held))) == ([0], 0)


def test_unrelated_annotators_with_many_labels_are_learned_by_the_independent_heads():
    simulated, representation = population(clusters=0, annotators=4, labels=200, rank=8, responses=12)
    training = Training(representation, simulated.feedback)
    scores = independent(training, Likelihood()).all_members(representation).numpy()
    truth = simulated.true_rewards(simulated.feedback.responses)
    assert np.corrcoef(scores.T, truth.T).diagonal(4).min() > 0.9
    by_length = length_only(training, Likelihood()).all_members(representation)[:, 0]
    assert abs(stats.spearmanr(by_length, representation.length).statistic) == pytest.approx(1)


def test_pairs_made_from_random_votes_do_not_leak():
    """Each vote is in many pairs, so a split by row would predict them well above chance."""
    generator, triples = np.random.default_rng(0), []
    for who in range(12):
        agreed, disagreed = np.split(generator.permutation(30), 2)
        triples += [(f"a{who}", f"s{a}", f"s{b}") for a in agreed for b in disagreed]
    feedback = table(triples)
    verdict, held = examined(represent(feedback), feedback)
    assert held.unit == "judgment"
    assert held.correct("shared").mean() < 0.6
    assert verdict.finding != "disagree"


def test_attributes_are_counted_by_cluster_with_numbers_in_quartiles():
    rows = [{"annotator": index, "age": 20 + index, "voted": index < 6} for index in range(13)]
    attributes = read_attributes(rows, [*map(str, range(12)), "absent"])
    assert "12 of 13" in attributes.notes[0]
    counts = make_up(attributes, [0] * 6 + [1] * 7)
    assert counts["voted"] == {"false": [0, 6], "true": [6, 0], "(not given)": [0, 1]}
    assert list(counts["age"].values()) == [[3, 0], [3, 0], [0, 3], [0, 3], [0, 1]]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"id": "a"}], "missing column 'annotator'"),
        ([{"annotator": "a"}, {"annotator": "a"}], "row 2: 'annotator' repeats 'a'"),
        ([{"annotator": "b"}], "none of its ids"),
    ],
)
def test_a_bad_attributes_table_is_refused(rows, cause):
    with pytest.raises(InputError, match=cause):
        read_attributes(rows, ["a"])
