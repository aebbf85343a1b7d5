"""How sure the Bayesian head is, against NUTS and against planted truth."""

from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from torch.nn.functional import softplus

import hetrlhf
from hetrlhf import InputError
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.bayesian import fit_bayesian_head
from hetrlhf.models.bayesian.density import Density
from hetrlhf.models.bayesian.sampler import sample
from hetrlhf.models.bayesian.terms import Comparisons
from hetrlhf.models.likelihood import Likelihood
from hetrlhf.models.linear_head import LinearHead
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.reward import RewardModel
from hetrlhf.models.reward.uncertainty import reward_intervals
from hetrlhf.runs.folder import save
from tests.populations import population, represent


@pytest.mark.parametrize("labels", [15, 50])
def test_the_sampler_agrees_with_nuts(labels):
    torch.manual_seed(0)
    features, member = torch.randn(30, 3) / 3**0.5, torch.arange(6).repeat_interleave(labels)
    items, truth = torch.randint(30, (len(member), 2)), torch.randn(3) + torch.randn(6, 3) * 0.7
    differences = features[items[:, 0]] - features[items[:, 1]]
    wins = (differences * truth[member]).sum(1).sigmoid().bernoulli()
    pairs = Pairs(items, wins, member, torch.ones(len(wins)))
    density = Density(features, [3], 0, [Comparisons(pairs, Likelihood())], 2)

    def heads(state):
        draw = density.draw(density.unknowns(state))
        return draw.members @ draw.slopes.T

    def potential(given):
        margins = (differences * heads(given["state"])[member]).sum(1)
        return (softplus(margins) - wins * margins).sum() + given["state"].square().sum() / 2

    start = 0.3 * torch.randn(sum(density.sizes))
    kernel = pyro.infer.NUTS(potential_fn=potential, max_tree_depth=5)
    chain = pyro.infer.MCMC(kernel, 350, 120, initial_params={"state": start}, disable_progbar=True)
    chain.run()
    exact = torch.stack(list(map(heads, chain.get_samples()["state"])))
    ours = torch.stack(list(map(heads, sample(density, start, 4000, 400, torch.Generator().manual_seed(0)))))
    assert ((ours.mean(0) - exact.mean(0)) / exact.std(0)).square().mean().sqrt() < 0.2
    assert (ours.std(0) / exact.std(0)).mean() == pytest.approx(1, abs=0.12)


class Traits:
    """Stands in for a backbone."""

    def represent(self, feedback):
        return represent(feedback)


def fitted(feedback, rank=None):
    head = fit_bayesian_head(representation := represent(feedback), feedback, rank=rank)
    model = (RewardModel.pooled if rank == 0 else RewardModel.personal)(Traits(), head, feedback.annotators)
    model.summarise(representation, feedback)
    return model


@pytest.mark.parametrize("labels", [15, 50])
def test_intervals_cover_planted_rewards_about_as_often_as_they_say(labels):
    hits = []
    for seed in range(3):
        simulated, representation = population(
            annotators=30, labels=labels, clusters=0, noise=1, prompts=60, seed=seed
        )
        model, feedback = fitted(simulated.feedback), simulated.feedback
        truth = torch.from_numpy(simulated.true_rewards(feedback.responses))
        truth = (truth - truth[feedback.items.ravel()].mean(0) + model.anchors()).flatten()
        item, member = torch.cartesian_prod(torch.arange(len(representation)), torch.arange(30)).T
        low, high = reward_intervals(model.head, representation, item, member).T
        hits.append(((low < truth) & (truth < high)).double().mean())
    assert 0.92 < np.mean(hits) < 0.98


@pytest.mark.parametrize("rank", [0, None])
def test_pessimism_certifies_less_than_the_true_gain_and_nothing_on_coin_flips(rank):
    for seed in range(3):
        simulated, _ = population(annotators=8, labels=100, clusters=1, noise=0.7, seed=seed)
        feedback = simulated.feedback
        rows = [
            {"prompt": feedback.prompts[p], "response": r}
            for p, r in zip(feedback.item_prompt, feedback.responses, strict=True)
        ]
        who = feedback.annotators[0]
        found = hetrlhf.pessimistic_policy(fitted(feedback, rank), rows, who)
        change = found.probabilities - 1 / np.bincount(feedback.item_prompt)[feedback.item_prompt]
        true_gain = change @ simulated.true_rewards(feedback.responses)[:, 0] / 0.7 / len(feedback.prompts)
        assert 0.2 * true_gain < found.value < true_gain

        coins = replace(
            feedback, values=np.random.default_rng(seed).integers(2, size=(len(feedback), 1)) * 1.0
        )
        model = fitted(coins, rank)
        ratio = hetrlhf.confidence_set(model, who, kind="likelihood_ratio", data=coins)
        for whom in ({"member": who}, {"alpha": 0}, {"confidence": ratio}):
            assert hetrlhf.pessimistic_policy(model, rows, **whom).value < 1e-6


def test_a_model_saved_without_anchors_is_never_aggregated(tiny_model, tmp_path):
    backbone = Backbone(BackboneConfig(tiny_model()))
    save(RewardModel.personal(backbone, LinearHead(backbone.width, 2), ["a", "b"]), tmp_path)
    rows = [{"prompt": "p", "response": "r"}]
    with pytest.raises(InputError, match="no anchors"):
        hetrlhf.score(tmp_path, rows, alpha=-1)
