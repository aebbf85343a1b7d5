from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from torch.nn.functional import softplus

from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import ANONYMOUS
from hetrlhf.functional.likelihoods import flattening
from hetrlhf.models.backbone import describe
from hetrlhf.models.bayesian import BayesianHead, fit_bayesian_head
from hetrlhf.models.bayesian.density import Density
from hetrlhf.models.bayesian.sampler import sample
from hetrlhf.models.bayesian.terms import Comparisons
from hetrlhf.models.clustering import fit_clusters
from hetrlhf.models.head import POPULATION
from hetrlhf.models.likelihood import Likelihood
from hetrlhf.models.newton import MemberLikelihoods
from hetrlhf.models.overlap import word_overlap
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.reward.questions import candidate_pairs, choose_questions
from hetrlhf.models.storable import described, rebuilt
from tests.populations import population, represent


def random_pairs(items, members, count):
    wins = torch.randint(3, (count,)) / 2
    return Pairs(torch.randint(items, (count, 2)), wins, torch.arange(count) % members, torch.rand(count))


@pytest.fixture(scope="module")
def fitted():
    simulated, representation = population(clusters=3)
    return simulated, representation, fit_bayesian_head(representation, simulated.feedback)


@given(seed=st.integers(0, 10_000), rank=st.integers(0, 3), texts=st.integers(0, 7), sided=st.booleans())
def test_the_gradient_is_that_of_the_stated_model(seed, rank, texts, sided):
    torch.manual_seed(seed)
    features, pairs = torch.randn(7, 5), random_pairs(7, 3, 20)
    if sided:
        pairs = replace(pairs, viewer=pairs.member.where(torch.rand(20) < 0.7, -1))
    density = Density(features, [2, 0, 3], texts, [Comparisons(pairs, Likelihood())], rank)
    state = torch.randn(sum(density.sizes), requires_grad=True)
    draw = density.draw(density.unknowns(state))
    basis = features @ draw.slopes + torch.cat([draw.effects, torch.zeros(7 - texts, rank + 1)])
    margin = ((basis[pairs.items[:, 0]] - basis[pairs.items[:, 1]]) * draw.members[pairs.member]).sum(1)
    if sided:
        margin = margin + 0.1 * (2 * density.unknowns(state).own[pairs.viewer]).sinh() * (pairs.viewer >= 0)
    loss = pairs.weight @ (pairs.win * softplus(-margin) + (1 - pairs.win) * softplus(margin))
    (expected,) = torch.autograd.grad(-loss - state.square().sum() / 2, state)
    torch.testing.assert_close(density.gradient(state.detach()), expected, atol=1e-3, rtol=1e-3)


def test_the_sampler_draws_from_a_known_gaussian():
    mean, deviation = torch.tensor([3.0, -1.0]).repeat(200), torch.tensor([0.01, 5.0]).repeat(200)

    class Gaussian:
        def gradient(self, state):
            return (mean - state) / deviation**2

        def curvature(self, state):
            return 1 / deviation**2

    draws = torch.stack(
        list(sample(Gaussian(), mean + 20 * deviation, 800, 100, torch.Generator().manual_seed(0)))
    )
    standard = ((draws - mean) / deviation).view(-1, 2)
    torch.testing.assert_close(standard.mean(0), torch.zeros(2), atol=0.04, rtol=0)
    torch.testing.assert_close(standard.std(0), torch.ones(2), atol=0.04, rtol=0)


def test_each_members_posterior_matches_scikit_learn():
    torch.manual_seed(0)
    basis, pairs = 3 * torch.randn(30, 4), random_pairs(30, 3, 100)
    pairs = replace(pairs, win=pairs.win.round())
    likelihoods = MemberLikelihoods(pairs.differences(basis).__getitem__, pairs, 4, Likelihood())
    weights, hessians = likelihoods.mode(torch.zeros(4), torch.eye(4) / 2, torch.zeros(4))
    covariances = (hessians + torch.eye(4) / 2).inverse()
    for member in range(3):
        own = pairs[pairs.member == member]
        x = own.differences(basis).double().numpy()
        reference = LogisticRegression(C=2, fit_intercept=False, tol=1e-9).fit(x, own.win, own.weight.numpy())
        np.testing.assert_allclose(weights[member], reference.coef_[0], atol=2e-3)
        hessian = x.T * (own.weight.numpy() * reference.predict_proba(x).prod(1)) @ x + np.eye(4) / 2
        np.testing.assert_allclose(covariances[member], np.linalg.inv(hessian), atol=2e-3)
    torch.testing.assert_close(covariances[3], 2 * torch.eye(4))


@given(mean=st.floats(-8, 8), deviation=st.floats(0, 6))
def test_flattening_matches_quadrature(mean, deviation):
    grid = torch.special.ndtri((torch.arange(2000) + 0.5) / 2000)
    exact = (mean + deviation * grid).sigmoid().mean()
    assert abs((mean * flattening(torch.tensor(deviation**2))).sigmoid() - exact) < 0.02


def test_pairs_that_reuse_a_judgment_share_its_weight():
    def weights(annotator):
        judged = [("a", "b"), ("a", "c"), ("a", "d"), ("e", "b"), ("x", "y")]
        rows = [{"prompt": "p", "chosen": a, "rejected": b, "annotator": annotator} for a, b in judged]
        return Pairs.of(read_feedback(rows)).weight.tolist()

    assert weights("ann") == pytest.approx([1.7 * (1 / 3 + 1 / 2) / 2, 1, 1, 1, 1])
    assert weights(None) == [1] * 5


def test_word_overlap_by_hand():
    feedback = read_feedback(
        [{"prompt": "The cat sat on a mat", "response": r} for r in ("the CAT, the dog", "")]
    )
    torch.testing.assert_close(
        word_overlap(feedback), torch.tensor([[2 / 3, 2 / 6, 1 / 3, 3 / 4], [0, 0, 0, 0]])
    )


def test_it_recovers_planted_rewards_and_groups(fitted):
    simulated, representation, head = fitted
    truth = torch.from_numpy(simulated.true_rewards(simulated.feedback.responses)).float()
    scores = head.all_members(representation)
    assert torch.cosine_similarity(scores - scores.mean(0), truth - truth.mean(0), dim=0).mean() > 0.9
    assert 2 <= head.rank <= 5
    cluster = fit_clusters(
        head, head.scorer(representation), Pairs.of(simulated.feedback), head.means[:-1], 3
    ).cluster
    assert adjusted_rand_score(simulated.cluster, cluster) == 1


def test_annotators_who_agree_are_shrunk_together():
    simulated, representation = population(clusters=1, noise=1.5)
    scores = fit_bayesian_head(representation, simulated.feedback).all_members(representation)
    assert scores.var(1).mean() < 0.1 * scores.mean(1).var()


def test_it_is_rebuilt_from_its_settings_and_state(fitted):
    _, representation, head = fitted
    again = rebuilt(described(head)).take_tensors(head.state_dict())
    torch.testing.assert_close(again.all_members(representation), head.all_members(representation))


def test_labels_narrow_the_posterior(fitted):
    _, representation, head = fitted
    item = torch.arange(len(representation))
    known, stranger = (
        head.reward_variance(representation, item, torch.tensor(who)) for who in (0, POPULATION)
    )
    assert 0 < known.mean() < stranger.mean() / 2


def test_a_text_unlike_any_in_training_scores_within_reason(fitted):
    _, representation, head = fitted
    strange = replace(
        representation, features=representation.features * 1e4, length=representation.length * 1e6
    )
    assert head.all_members(strange).abs().max() < 5 * head.all_members(representation).abs().max()


def test_items_in_no_record_and_the_order_within_a_pair_do_not_matter(fitted):
    simulated, representation, _ = fitted
    feedback = simulated.feedback.select(simulated.feedback.prompt < 10)
    unused = torch.from_numpy(feedback.item_prompt >= 10)
    spoiled = replace(representation, features=representation.features.where(~unused[:, None], torch.nan))
    swapped = replace(feedback, items=feedback.items[:, ::-1].copy(), values=1 - feedback.values)
    heads = [
        BayesianHead(1, len(feedback.annotators), steps=40).fit(*given, torch.from_numpy(feedback.annotator))
        for given in ((representation, feedback), (spoiled, swapped))
    ]
    torch.testing.assert_close(
        *(head.all_members(representation[~unused]) for head in heads), atol=0.02, rtol=0
    )


def test_anonymous_records_train_the_population_and_ties_train_indifference():
    simulated, representation = population(clusters=1)
    feedback = simulated.feedback
    anonymous = replace(feedback, annotators=["silent"], annotator=np.full(len(feedback), ANONYMOUS))
    head = fit_bayesian_head(representation, anonymous)
    scores = head(representation, torch.arange(len(representation)), torch.tensor(POPULATION))
    assert np.corrcoef(scores, simulated.true_rewards(feedback.responses)[:, 0])[0, 1] > 0.95
    tied = fit_bayesian_head(representation, replace(feedback, values=feedback.values * 0 + 0.5), rank=0)
    assert tied.weights().shape == (2, 1)
    assert tied.all_members(representation).std() < 0.1 * scores.std()


def test_opposite_rankings_give_opposite_rewards():
    rows = [
        {"prompt": f"p{prompt}", "response": "word " * size, "annotator": name, "rank": 5 + sign * size}
        for prompt in range(8)
        for name, sign in (("terse", 1), ("wordy", -1))
        for size in (1, 2, 3, 4)
    ]
    feedback = read_feedback(rows)
    scores = fit_bayesian_head(representation := represent(feedback), feedback).all_members(representation)
    assert scores[:4].argsort(0).T.tolist() == [[3, 2, 1, 0], [0, 1, 2, 3]]


def test_questions_go_where_the_doubt_is_and_do_not_repeat_themselves():
    # Pairs 0 and 1 ask the same thing, pair 2 another, and pair 3 what is already known.
    basis = torch.tensor([[3.0, 0, 0], [2.99, 0, 0], [0, 3.1, 0], [0, 0, 9]]).repeat_interleave(2, 0)
    basis[1::2] = 0
    covariance = torch.tensor([1.0, 1.0, 1e-6]).diag()
    chosen, worth = choose_questions(basis, torch.arange(8).view(4, 2), torch.zeros(8), covariance, 9)
    assert chosen.tolist() == [0, 2, 1, 3]
    # An answer to pair 0 removes 9 / 4 / (1 + 9 pi / 8) of the variance along its direction.
    assert worth[0] == pytest.approx(9 / 4 / (1 + 9 * np.pi / 8) * 17.94 / 27.55, rel=1e-3)


def test_candidates_stay_within_a_prompt_and_within_the_limit():
    rows = [{"prompt": f"p{index % 2}", "response": str(index)} for index in range(40)]
    assert len(candidate_pairs(read_feedback(rows))) == 2 * 190
    pairs = candidate_pairs(read_feedback(rows), most=50)
    assert 30 < len(pairs) <= 50
    assert (pairs[:, 0] % 2 == pairs[:, 1] % 2).all()


def test_what_was_learned_of_a_text_carries_over_to_a_nearly_identical_one():
    def table(prompt="What now?", written=str):
        texts = [written(f"Plan {at}") for at in range(6)]
        return read_feedback(
            [{"prompt": prompt, "chosen": a, "rejected": b} for a, b in combinations(texts, 2)]
        )

    def scores(feedback):
        """The features say nothing, so all is in the texts' own effects."""
        return head.all_members(replace(represent(feedback), overlap=None))[:, 0]

    head = fit_bayesian_head(replace(represent(table()), overlap=None), table(), rank=0)
    assert (scores(table()).diff() < 0).all()
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What now?"}]
    for variant in (
        table("what now? "),
        table(chat),
        table("Wht now"),
        table(written=str.upper),
        table(written="{}.".format),
    ):
        torch.testing.assert_close(scores(variant), scores(table()))
    assert scores(table(written="Not {}".format)).std() < 1e-5


def test_responses_that_differ_only_in_case_can_still_be_told_apart():
    rows = [
        {"prompt": "p", "chosen": f"go {at}", "rejected": f"GO {at}", "annotator": who}
        for at in range(9)
        for who in "ab"
    ]
    feedback = read_feedback(rows)
    representation = describe(feedback, torch.tensor([[text.isupper(), 1.0] for text in feedback.responses]))
    head = fit_bayesian_head(representation, feedback, rank=0)
    assert (
        head.win_probability(representation, torch.from_numpy(feedback.items), torch.zeros(18).long()).min()
        > 0.8
    )
