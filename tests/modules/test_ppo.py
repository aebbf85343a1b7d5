import json
import math

import pytest
import torch
import transformers
from lightning import Callback, seed_everything

from hetrlhf import InputError
from hetrlhf.convex.ellipsoid import Ellipsoid
from hetrlhf.data import FeedbackDataModule
from hetrlhf.models.config import BackboneConfig
from hetrlhf.models.policy import REFERENCE
from hetrlhf.models.policy.sampling import sample
from hetrlhf.modules import PPO, KLConfig, RewardConfig, RolloutConfig, UpdateConfig, base
from hetrlhf.modules.optimizer import OptimizerConfig
from hetrlhf.modules.policy import ppo
from tests import words
from tests.tiny import train


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    return words.build(tmp_path_factory.mktemp("words"), hidden_dropout=0.5)


@pytest.fixture
def follow(language, tmp_path, monkeypatch):
    """Train PPO on a reward that counts words; returns the module and each step's logged metrics."""

    def run(tastes, rollouts, reward=None, kind="annotator", annotators=None, folder=language, **settings):
        model = words.counting_reward(language, tastes, kind, annotators)
        about = {"format_version": 1, "type": "reward", "member_kind": kind, "members": model.members}
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model/model.json").write_text(json.dumps(about | {"annotators": model.annotators}))
        monkeypatch.setattr(base, "load", lambda *_, **__: model)
        logged = []

        class Watch(Callback):
            def on_train_batch_end(self, trainer, *_):
                logged.append({name: float(value) for name, value in trainer.callback_metrics.items()})

        seed_everything(0, verbose=False)
        options = settings.pop("trainer", {})
        defaults = {
            "rollout": RolloutConfig(128, 2),
            "optimizer": OptimizerConfig(2e-3, 2e-2, warmup_steps=0),
        }
        defaults |= {"backbone": BackboneConfig(folder, 0.5), "kl": KLConfig(0.3, None)}
        module = PPO(
            RewardConfig(str(tmp_path), **{"missing_eos_penalty": 0} | (reward or {})), **defaults | settings
        )
        data = FeedbackDataModule([{"prompt": "a b", "split": "train"}])
        train(module, data, max_epochs=rollouts, callbacks=[Watch()], **options)
        return module, logged

    return run


def distributions(module, member=0):
    """Over every response of up to two tokens: the policy, the reference, and the counts of the words."""
    responses = words.all_responses(2)
    items = words.as_items(module.policy, "a b", responses)
    with torch.no_grad():
        policy, reference = (module.policy(items, own).sum((1, 2)).exp() for own in (member, REFERENCE))
    return (
        policy,
        reference,
        torch.tensor([[ids.count(2 + word) for word in range(3)] for ids in responses]).float(),
    )


def test_ppo_reaches_the_closed_form_optimum(follow):
    taste, beta = [1.0, -0.5, 0.3], 1.0
    settings = {"rollout": RolloutConfig(1024, 2), "optimizer": OptimizerConfig(5e-4, 2e-2, warmup_steps=0)}
    module, _ = follow([taste], 40, kl=KLConfig(beta, None), **settings)
    policy, reference, counts = distributions(module)
    optimum = (reference.log() + counts @ torch.tensor(taste) / beta).softmax(0)
    assert (policy - optimum).abs().sum() / 2 < 0.05
    assert (reference - optimum).abs().sum() / 2 > 0.2


def test_the_worst_off_aggregate_serves_a_minority_that_the_mean_gives_up(follow):
    tastes, cluster_of = [[2.0, -2, 0.6], [-2, 2, 0.6]], {str(who): int(who >= 7) for who in range(10)}
    gains = {}
    for alpha in ("-inf", 0):
        module, _ = follow(tastes, 20, {"alpha": alpha}, "cluster", cluster_of)
        policy, reference, counts = distributions(module)
        gains[alpha] = (policy - reference) @ counts @ torch.tensor(tastes).T
    assert gains["-inf"].min() > 0 and gains[0][1] < -0.5 and gains[0][0] > gains["-inf"][0]


def test_each_cluster_gets_its_own_policy(follow):
    module, _ = follow([[1.0, 0, 0], [0, 1, 0]], 8, kind="cluster", annotators={"x": 1, "y": 0})
    assert module.policy.members == ["0", "1"] and module.policy.annotators == {"x": 1, "y": 0}
    for member in (0, 1):
        policy, reference, counts = distributions(module, member)
        gains = (policy - reference) @ counts
        assert gains[member] > 0.3 and gains[1 - member] < 0


def test_an_aggregate_is_anchored_on_the_references_samples(follow, monkeypatch):
    settings = ([[1.0, 0, 0], [0, 1, 0]], 10, {"alpha": -1})
    module, plain = follow(*settings)
    _, reference, counts = distributions(module)
    counts = counts[:, :2]  # each member's reward
    mean = reference @ counts
    deviation = (reference @ (counts - mean).square()).sqrt()
    assert ((module.rows.bank.anchors[0] - mean).abs() < 0.15 * deviation).all()
    assert module.rows.bank.anchor_counts == {0: 256}
    basis = words.CountingHead.basis
    monkeypatch.setattr(words.CountingHead, "basis", lambda *own: basis(*own) + torch.tensor([9.0, 0, 0]))
    assert follow(*settings)[1][0]["rollout/score"] == pytest.approx(plain[0]["rollout/score"], abs=1e-4)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_first_ratio_is_1_and_the_first_kl_0_despite_dropout(precision, follow, monkeypatch):
    ratios, loss = [], ppo.ppo.clipped_policy_loss
    monkeypatch.setattr(
        ppo.ppo, "clipped_policy_loss", lambda *own: ratios.append(own[0].detach()) or loss(*own)
    )
    settings = {"rollout": RolloutConfig(16, 5, temperature=0.5), "trainer": {"precision": precision}}
    _, logged = follow([[1.0]], 1, **settings)
    assert logged[0]["rollout/kl"] == 0 and not ratios[0].any() and ratios[1].any()


def test_only_unfinished_responses_are_penalised_for_any_stop_token(follow, tmp_path):
    folder = words.build(tmp_path / "stops")
    transformers.GenerationConfig(eos_token_id=[1, 3]).save_pretrained(folder)
    module, logged = follow([[0.0]], 1, {"missing_eos_penalty": 5}, folder=folder)
    drawn = sample(module.policy, ["a b"], 200, 2, [[0]])
    last = [int.from_bytes(item.response[-4:], "little") for item in drawn.items]
    scores = module.rows.bank.scores(drawn, torch.zeros(1, 200, 1), 0)[0].tolist()
    assert {1, 2, 3} <= set(last) and scores == [0 if token in (1, 3) else -5 for token in last]
    assert logged[0]["rollout/score"] == pytest.approx(-5 * (1 - logged[0]["rollout/eos_rate"]), abs=1e-5)


def test_a_length_penalty_curbs_a_reward_for_length(follow):
    lengths = [
        [step["rollout/length"] for step in follow([[0.5] * 4], 8, reward, rollout=RolloutConfig(64, 8))[1]]
        for reward in ({}, {"length_penalty": 0.6})
    ]
    assert lengths[0][-1] > lengths[0][0] + 1 and lengths[1][-1] < lengths[1][0]


def test_beta_is_steered_by_the_kl(follow):
    _, logged = follow([[3.0]], 5, kl=KLConfig(0.1, 0.01), update=UpdateConfig(epochs=2, minibatches=3))
    assert [step["rollout/beta"] for step in logged[::6]] == pytest.approx(
        [0.1, 0.08, 0.096, 0.1152, 0.13824]
    )


def test_a_reward_that_is_not_finite_stops_the_run(follow):
    with pytest.raises(InputError, match="a reward is not finite at step 0"):
        follow([[1.0], [2.0]], 1, {"rule": lambda rewards, weights: rewards.log().sum(-1) * math.nan})


def test_pessimism_takes_the_norm_of_the_mean_difference(language):
    heads, matrix = [[1.0, -2.0], [0.5, 1.0]], torch.tensor([[4.0, 1], [1, 2]])
    reward = words.counting_reward(language, heads)
    sets = [
        Ellipsoid.from_matrix(torch.tensor(head), matrix - ridge * torch.eye(2), 0.7, ridge=ridge)
        for head, ridge in zip(heads, (0, 3 - 2**0.5), strict=True)  # the second leaves one axis
    ]
    basis = torch.tensor([[[3.0, 0], [-2, 1]], [[0, -2], [1, 3]]])
    mean, measured = basis.mean((0, 1)), torch.cat([basis @ torch.tensor(heads).T, basis], -1)
    penalty = 0.7 * (mean @ matrix.inverse() @ mean).sqrt()
    for member, expected in ((0, heads[0]), (None, [0.75, -0.5])):
        objective = reward.objective(member, 0, pessimism=0.9)
        vars(objective)["_sets"] = sets if member is None else sets[:1]
        assert objective.of_policy(measured).mean().item() == pytest.approx(
            float(torch.tensor(expected) @ mean - penalty), abs=1e-5
        )
        assert not objective.of_policy(measured * 0).any()
    centred = basis[0] - basis[0].mean(0)
    each = centred @ torch.tensor([0.75, -0.5]) - 0.7 * ((centred @ matrix.inverse()) * centred).sum(1).sqrt()
    torch.testing.assert_close(objective.of_candidates(measured[0]), each)
