"""Ordered scales, choices of one, several axes and mixed tables, by simulated people in two camps."""

import csv

import numpy as np
import pytest
import torch
from scipy.special import expit
from torch.nn.functional import binary_cross_entropy_with_logits, pad

import hetrlhf
from hetrlhf import InputError
from hetrlhf.feedback.ratings import on_all_axes
from hetrlhf.feedback.read import read_feedback
from hetrlhf.functional import ordinal_loss, ranking_loss
from hetrlhf.models.backbone import describe
from hetrlhf.models.bayesian import fit_bayesian_head
from hetrlhf.models.bayesian.density import Density
from hetrlhf.models.bayesian.fit import Training
from hetrlhf.models.bayesian.terms import terms_of
from hetrlhf.models.likelihood import Likelihood
from tests import tiny

pytestmark = pytest.mark.short_chains(fold=100, final=700)
CUTS = np.array([-3, -2.4, 0, 3.0])
FEATURES = ["depth", "tone"]


def worth(who, traits):
    return traits @ [1.5, -1.5 if who % 2 else 1.5]


def rating_rows(people, each, seed=0):
    """`rating` has five uneven levels. All agree on `correct`, a vote, and only the camps tell on `style`."""
    generator, rows, truths = np.random.default_rng(seed), [], []
    for who in people:
        noise = 2.5 if who == 0 else 1
        for at, traits in enumerate(generator.normal(size=(each, 2))):
            above = expit((worth(who, traits) - CUTS) / noise)
            truths.append([1 + above.sum(), expit(3 * traits[0]), 50 + 10 * traits[1] * (-1) ** who])
            given = {
                "rating": 1 + int((generator.random() < above).sum()),
                "correct": int(generator.random() < truths[-1][1]),
                "style": truths[-1][2] + generator.normal(0, 5),
            }
            texts = {
                "prompt": f"Question {seed}-{who}-{at}",
                "response": "An answer.",
                "annotator": f"p{who}",
            }
            rows.append(texts | dict(zip(FEATURES, traits.tolist(), strict=True)) | given)
    return rows, np.array(truths)


def comparison_rows(people, each, seed=0):
    generator, rows = np.random.default_rng(seed + 100), []
    for who in people:
        for at, traits in enumerate(generator.normal(size=(each, 2, 2))):
            chosen, rejected = traits[np.argsort(-worth(who, traits) - generator.gumbel(size=2))].tolist()
            rows.append(
                {
                    "prompt": f"Pair {seed}-{who}-{at}",
                    "chosen": "One.",
                    "rejected": "Two.",
                    "annotator": f"p{who}",
                }
                | {f"chosen_{name}": own for name, own in zip(FEATURES, chosen, strict=True)}
                | {f"rejected_{name}": own for name, own in zip(FEATURES, rejected, strict=True)}
            )
    return rows


def choice_rows(people, each, offered=6):
    generator, rows = np.random.default_rng(0), []
    for who in people:
        for at, traits in enumerate(generator.normal(size=(each, offered, 2))):
            picked = np.argmax(worth(who, traits) + generator.gumbel(size=offered))
            for place, (depth, tone) in enumerate(traits.tolist()):
                texts = {"prompt": f"Choice {who}-{at}", "response": f"No. {place}", "annotator": f"p{who}"}
                rows.append(texts | {"depth": depth, "tone": tone, "picked": bool(place == picked)})
    return rows


def read(rows, **options):
    feedback = on_all_axes(read_feedback(rows, features=FEATURES, **options))
    return describe(feedback, torch.from_numpy(np.hstack([*feedback.features.values()]))), feedback


def unexplained(run, rows, truth):
    expected = np.array([list(row["axes"].values()) for row in hetrlhf.score(run, rows)])
    return np.square(expected - truth[:, : expected.shape[1]]).mean(0) / truth.var(0)[: expected.shape[1]]


def gradients(training, stated):
    """The sampler's, and autograd's of a `stated` loss of the rewards [axes, members, items]."""
    terms = terms_of(training.comparisons, training.ratings, training.raters, Likelihood(), alike=False)
    density = Density(training.features, training.feature_map.groups, 0, terms, 2)
    state = torch.randn(sum(density.sizes), generator=torch.Generator().manual_seed(0), requires_grad=True)
    draw = density.draw(unknowns := density.unknowns(state))
    rewards = draw.members.view_as(unknowns.tastes) @ (training.features @ draw.slopes).T
    loss = stated(rewards, unknowns.own.split(density.own_sizes))
    return density.gradient(state.detach()), torch.autograd.grad(-loss - state.square().sum() / 2, state)[0]


def test_the_gradient_of_mixed_kinds_and_axes_is_that_of_the_stated_model():
    rows = rating_rows(range(3), 20)[0]
    training = Training(*read([*rows, rows[0] | {"annotator": None}, *comparison_rows(range(3), 4)]))

    def stated(rewards, unknowns):
        pairs = training.comparisons
        margins = -rewards[0, pairs.member[:, None], pairs.items].diff()[:, 0]
        loss = binary_cross_entropy_with_logits(margins, pairs.win, pairs.weight, reduction="sum")
        for axis, (raters, records, own) in enumerate(
            zip(training.raters.axes, training.ratings, unknowns[1:], strict=True)
        ):
            offsets = raters.offsets[-1] + own[-2] + pad(raters.doubts[-1].sqrt() * own[:-2], (0, 1))
            unit, noise = (
                raters.unit * (-0.7 * own[-1] * (not axis)).exp(),
                raters.dispersions[records.member],
            )
            margins = offsets[records.member] + rewards[axis, records.member, records.items[:, 0]] / unit
            if axis:
                loss += binary_cross_entropy_with_logits(margins, records.win, 1 / noise, reduction="sum")
            else:
                above = ((margins[:, None] - raters.cuts).double() / noise[:, None].sqrt()).sigmoid()
                chances = -pad(pad(above, (1, 0), value=1), (0, 1)).diff()
                loss -= chances.gather(1, (4 * records.win[:, None]).long()).log().sum()
        return loss

    torch.testing.assert_close(*gradients(training, stated), atol=5e-3, rtol=2e-3)


def test_the_sampler_and_gradient_steps_share_the_likelihood_of_a_choice():
    training = Training(*read(choice_rows(range(3), 4, offered=4), columns={"picked": "picked"}))

    def stated(rewards, _):
        pairs = training.comparisons
        picked, rivals = (
            torch.where(pairs.win[:, None] == 1, pairs.items, pairs.items.flip(1)).view(-1, 3, 2).unbind(2)
        )
        scores = rewards[0, pairs.member[::3, None], torch.cat([picked[:, :1], rivals], 1)]
        return ranking_loss(scores, torch.tensor([1.0, 2, 2, 2])).sum()

    torch.testing.assert_close(*gradients(training, stated), atol=1e-3, rtol=1e-3)


def test_the_loss_of_a_level_is_its_share_of_the_logistic_curve():
    margin, cuts = torch.tensor(0.7), torch.tensor([-torch.inf, -1, 0.5, torch.inf])
    chances = (-ordinal_loss(margin, cuts[:-1], cuts[1:])).exp()
    assert chances.tolist() == pytest.approx([expit(-1.7), expit(-0.2) - expit(-1.7), expit(0.2)])


def test_an_ordered_scale_has_its_cut_points_and_each_raters_noise_found():
    raters = fit_bayesian_head(*read(rating_rows(range(8), 250)[0], axes=["rating"])).raters
    noise = raters.dispersions[:-1].sqrt()
    assert (raters.cuts.diff() / noise[1:].mean()).tolist() == pytest.approx(np.diff(CUTS), rel=0.2)
    assert noise[0] > 1.3 * noise[1:].max()


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """People 0 to 7 rate, and 6 to 9 compare, in one CSV."""
    folder, rows = (
        tmp_path_factory.mktemp("kinds"),
        rating_rows(range(8), 60)[0] + comparison_rows(range(6, 10), 40),
    )
    rows = [row | {"words": 2} if "rating" in row else row for row in rows[::2] + rows[1::2]]
    with (folder / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], *(rows[-1].keys() - rows[0].keys())])
        writer.writeheader()
        writer.writerows(rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hetrlhf.analysis.validation.ENOUGH_TO_MEASURE", 1)
        patch.setattr("hetrlhf.analysis.validation.ENOUGH_TO_TEST", 400)
        results = hetrlhf.compare(folder / "rows.csv", "none", folder / "out", features=FEATURES)
    return results, folder / "out/best"


def test_every_axis_is_personal_and_both_kinds_teach_one_reward(result):
    results, run = result
    assert results["finding"] == "disagree" and results["train_records"] == 640
    clusters = results["annotator_clusters"]
    assert clusters["p2"] == clusters["p8"] != clusters["p9"] == clusters["p3"]
    assert (unexplained(run, *rating_rows(range(8), 40, 1)) < 0.15).all()
    # Those who only compared are expected to rate as their camp does, and those who only rated to choose so.
    assert unexplained(run, *rating_rows([8, 9], 60, 1))[0] < 0.25
    metrics = hetrlhf.evaluate(run, comparison_rows(range(1, 6), 200, 1))
    assert metrics["accuracy"] > 0.78 and metrics["log_loss"] < 0.42


def test_a_mixed_table_is_scored_row_by_row(result):
    ratings, pairs = rating_rows([1, 2], 1, 1)[0], comparison_rows([1], 2, 1)
    (one, two), (first, second) = (hetrlhf.score(result[1], own, keep="prompt") for own in (ratings, pairs))
    rows = [ratings[0], *pairs, ratings[1]]
    assert hetrlhf.score(result[1], rows, keep="prompt") == [one, first, second, two]
    assert list(one["axes"]) == ["rating", "correct", "style"]
    assert hetrlhf.evaluate(result[1], rows)["axes"]["style"]["ratings"] == 2


def test_a_newcomer_who_rates_one_axis_is_known_on_the_others(result, tmp_path):
    styled = [row | {"rating": None, "correct": None} for row in rating_rows([11], 15, 1)[0]]
    new = rating_rows([11], 60, 2)
    hetrlhf.adapt(result[1], styled + comparison_rows([12], 15), tmp_path / "run")
    before, after = unexplained(result[1], *new), unexplained(tmp_path / "run", *new)
    assert after[2] < 0.15 < 0.7 < before[2] and after[0] < 0.6 * before[0]
    assert hetrlhf.evaluate(tmp_path / "run", comparison_rows([12], 100, 1))["accuracy"] > 0.75
    with pytest.raises(InputError, match="learned 'correct' from 0 to 1"):
        hetrlhf.adapt(result[1], [row | {"correct": 5} for row in styled])


@pytest.mark.parametrize(
    ("config", "settings", "most"), [("shared", {"model__estimator": "plain"}, 0.25), ("clustered", {}, 0.25)]
)
def test_other_heads_learn_a_mixed_table_too(config, settings, most, tmp_path):
    rows = rating_rows(range(1, 5), 60)[0] + comparison_rows(range(3, 7), 40)
    tiny.fit(config, "none", rows, tmp_path, data__features=FEATURES, **settings)
    assert unexplained(tmp_path, *rating_rows(range(1, 5), 40, 1))[0] < most
    assert hetrlhf.evaluate(tmp_path, comparison_rows([5, 6], 100, 1))["accuracy"] > 0.75


def test_rows_keep_their_order_whatever_their_layouts():
    asked = {"prompt": "p", "annotator": "ana"}
    pairs = [
        {"chosen": "a", "rejected": "x"},
        {"response_a": "b", "response_b": "x", "choice": "a"},
        {"chosen": "c", "rejected": "x"},
    ]
    singles = [{"response": "a", "rating": 1}, {"response": "b", "rank": 1}, {"response": "c", "rating": 2}]
    for rows in (pairs, singles):
        feedback = read_feedback([asked | row for row in rows], responses_only=True)
        assert [feedback.responses[item] for item in feedback.items[:, 0]] == ["a", "b", "c"]


def test_files_of_different_kinds_are_one_table(tmp_path):
    asked = {"prompt": "p", "annotator": "ana"}
    tiny.write_rows(
        tmp_path / "a.jsonl", [asked | {"response": text, "rank": at} for at, text in enumerate("xyz")]
    )
    tiny.write_rows(tmp_path / "b.jsonl", [asked | {"response_a": "x", "response_b": "w", "choice": "tie"}])
    pairs = read_feedback(tmp_path)
    texts = ["".join(pairs.responses[item] for item in own) for own in pairs.items]
    assert dict(zip(texts, pairs.values[:, 0], strict=True)) == {"xy": 1, "xz": 1, "yz": 1, "xw": 0.5}
    tiny.write_rows(tmp_path / "c.jsonl", [asked | {"response": "w", "rating": 4}])
    assert [own.values[-1].tolist() for own in read_feedback(tmp_path).by_kind()] == [[0.5], [4]]
    tiny.write_rows(tmp_path / "c.jsonl", [asked | {"response": "w"}])
    with pytest.raises(InputError, match=r"c\.jsonl, line 1: this response has no rating"):
        read_feedback(tmp_path)
