import math

import numpy as np
import pytest
import torch
import transformers
from lightning import Callback, seed_everything
from sklearn.metrics import adjusted_rand_score

from hetrlhf import InputError
from hetrlhf.data import FeedbackDataModule
from hetrlhf.feedback.pooled import pooled_opinions
from hetrlhf.feedback.read import read_feedback
from hetrlhf.functional.tilting import lost_mass
from hetrlhf.models.config import BackboneConfig
from hetrlhf.models.policy import REFERENCE, Policy
from hetrlhf.models.policy.sampling import sample
from hetrlhf.modules import DPO, POPDPO, SFT, ClusterDPO
from hetrlhf.modules.optimizer import OptimizerConfig
from hetrlhf.modules.policy.pop_dpo import sampled_comparisons
from hetrlhf.training.bank import ReferenceBank
from tests import words
from tests.tiny import simulated_rows, train

ANSWERS = ["a", "b", "c d"]
OPINIONS = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6], [0.6, 0.3, 0.1]], dtype=torch.float64)


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    return words.build(tmp_path_factory.mktemp("words"))


def data_of(rows, **options):
    return FeedbackDataModule([{"split": "train"} | row for row in rows], **options)


class Watch(Callback):
    """The losses, and the gradient of the first update."""

    def __init__(self):
        self.losses, self.gradient = [], None

    def on_train_batch_end(self, trainer, *_):
        self.losses.append(float(trainer.callback_metrics["train/loss"]))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        assert module.policy.passes.layers[-1].training and not module.policy.passes.layers[0].training
        if self.gradient is None:
            self.gradient = torch.cat([p.grad.flatten() for p in module.parameters() if p.requires_grad])


def watched(module, data, **options):
    train(module, data, callbacks=[watch := Watch()], **options)
    return watch


def test_sft_loss_is_the_mean_over_response_tokens_in_any_steps(language):
    rows = [{"prompt": f"{p} a", "response": "b " * n} for p, n in zip("abcd", (0, 1, 2, 9), strict=True)]
    whole = watched(SFT(backbone=BackboneConfig(language, 0.5)), data_of(rows, batch_size=4))
    model = transformers.AutoModelForCausalLM.from_pretrained(language)
    tokens = [
        words.plain_log_probability(model, [2 + p, 2], [3] * n + [1]) for p, n in enumerate((0, 1, 2, 9))
    ]
    assert whole.losses == pytest.approx([-torch.cat(tokens).mean().item()], abs=1e-5)
    module = SFT(backbone=BackboneConfig(language, 0.5))
    accumulated = watched(module, data_of(rows, batch_size=1), accumulate_grad_batches=4)
    torch.testing.assert_close(accumulated.gradient, whole.gradient)


def test_sft_learns_the_chosen_side_and_to_stop(language):
    choices = {"a": ("c d", "a"), "b": ("a", "c d"), "tie": ("a", "b")}
    rows = [{"prompt": "a", "response_a": a, "response_b": b, "choice": c} for c, (a, b) in choices.items()]
    module, data = SFT(backbone=BackboneConfig(language, 0), optimizer=OptimizerConfig(1e-2)), data_of(rows)
    train(module, data, max_epochs=40)
    drawn = sample(module.policy, ["a"], 50, 6, [[0]])
    assert drawn.texts.count("c d") > 44 and drawn.finished.all()
    assert module.counts["train_records"] == 2 and any("ties" in note for note in module.rows.feedback.notes)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("kind", [DPO, POPDPO, ClusterDPO])
def test_the_first_loss_is_ln_2_despite_dropout_and_every_weight_gets_a_gradient(kind, precision, tiny_model):
    module = kind(backbone=BackboneConfig(tiny_model(language_head=True, attention_dropout=0.5), 0.5))
    watch = watched(module, data_of(simulated_rows(), batch_size=20), precision=precision)
    assert watch.losses[0] == pytest.approx(math.log(2), abs=1e-5 if precision == "32-true" else 5e-3)
    assert watch.gradient.count_nonzero() > len(watch.gradient) / 3  # an adapter's first factor waits a step


def test_dpo_loss_by_hand(language):
    trained = {"prompt": "a", "chosen": "b c", "rejected": "d", "split": "train"}
    module = DPO(0.3, backbone=BackboneConfig(language, 0.5), optimizer=OptimizerConfig(1e-2))
    train(
        module,
        FeedbackDataModule([trained, trained | {"chosen": "d d", "split": "validation"}]),
        max_epochs=4,
    )
    pairs = [([3, 4, 1], [5, 1]), ([5, 5, 1], [5, 1])]
    now, before = (
        torch.tensor([[words.plain_log_probability(model, [2], ids).sum() for ids in own] for own in pairs])
        for model in (module.policy.model, transformers.AutoModelForCausalLM.from_pretrained(language))
    )
    learned, held = (-(now - before).diff()[:, 0]).tolist()
    lost, log_loss = math.log(before[1].exp().sum() / now[1].exp().sum()), math.log1p(math.exp(-0.3 * held))
    assert learned > 1 and lost > 1
    expected = {
        "records": 1,
        "loss": log_loss + 0.05 * lost,
        "log_loss": log_loss,
        "accuracy": float(held > 0),
    }
    assert module.results["validation"] == pytest.approx(expected, abs=1e-5)


def test_lost_mass_ignores_padding_and_any_gain():
    now, before = torch.tensor([[[0.1, 0.2, 0.9], [0.5, 0.1, 0.1]], [[0.3, 0.3, 0.1], [0.1, 0.2, 0.1]]]).log()
    real = torch.tensor([[True, True, False], [True, True, True]])
    assert lost_mass(now, before, real).tolist() == pytest.approx([math.log(2), 0])


def test_the_reference_cache_serves_only_the_same_weights_and_tokens(
    language, tmp_path, empty_cache, monkeypatch
):
    def reference(folder, response="b c d", **settings):
        policy = Policy(BackboneConfig(folder, 0.5, **settings))
        feedback = read_feedback([{"prompt": "a", "response": response}])
        return ReferenceBank(policy, feedback).reference(np.array([0])).item()

    changed = transformers.AutoModelForCausalLM.from_pretrained(words.build(tmp_path / "other"))
    changed.get_output_embeddings().weight.data[3] *= 2
    changed.save_pretrained(tmp_path / "other")
    variants = [(language,), (str(tmp_path / "other"),), (language, "b d d")]
    found = [reference(*variant) for variant in variants] + [reference(language, max_length=4)]
    assert len(set(found)) == 4
    assert found[:3] == [reference(*variant, cache_gb=0) for variant in variants]
    monkeypatch.setattr(Policy, "_tokens_of", None)
    assert reference(language) == found[0]


@pytest.mark.parametrize(
    ("alpha", "beta", "loss", "pool"),
    [
        (-math.inf, 1.0, "expected", OPINIONS.amin(0)),
        (0, 0.5, "expected", OPINIONS.prod(0) ** (1 / 3)),
        (1, 2.0, "expected", OPINIONS.mean(0)),
    ],
)
def test_pop_dpo_reaches_its_closed_form(alpha, beta, loss, pool, language):
    rows = [
        {"prompt": "a", "response": answer, "annotator": who, "probability": float(share)}
        for who, opinion in enumerate(OPINIONS)
        for answer, share in zip(ANSWERS, opinion, strict=True)
    ]
    module = POPDPO(
        alpha, loss, beta=beta, backbone=BackboneConfig(language, 0.5), optimizer=OptimizerConfig(3e-3)
    )
    train(module, data_of(rows), max_epochs=60)
    items = words.as_items(module.policy, "a", [[2, 1], [3, 1], [4, 5, 1]])
    policy, reference = (module.policy(items, member).sum((1, 2)).detach() for member in (0, REFERENCE))
    optimum = (reference + pool.log() / beta).softmax(0)
    assert (
        (policy.softmax(0) - optimum).abs().sum() / 2
        < 0.02
        < (reference.softmax(0) - optimum).abs().sum() / 2
    )


def test_sampled_winners_follow_the_pool_against_a_uniform_rival(language):
    rows = [
        {"prompt": "a", "response": answer, "annotator": "x", "probability": float(share)}
        for answer, share in zip(ANSWERS, OPINIONS[0], strict=True)
    ]
    pooled = pooled_opinions(read_feedback(rows), 1, 0).select(np.zeros(20_000, int))
    pairs = sampled_comparisons(pooled, np.random.default_rng(0).random((20_000, 2))).items
    expected = OPINIONS[0, :, None].numpy() * (1 - np.eye(3)) / 2
    np.testing.assert_allclose(
        np.bincount(pairs @ [3, 1], minlength=9).reshape(3, 3) / 20_000, expected, atol=0.01
    )
    module = POPDPO(1, "sampled", backbone=BackboneConfig(language, 0.5))
    assert watched(module, data_of(rows)).losses == pytest.approx([math.log(2)], abs=1e-5)


def test_votes_become_opinions_and_each_split_is_pooled_apart():
    votes = [("x", "a", "b"), ("x", "a", "b"), ("x", "b", "a"), ("y", "b", "a"), ("x", "a", "c")]
    rows = [
        {"prompt": "p", "annotator": w, "chosen": c, "rejected": r, "split": "train"} for w, c, r in votes
    ]
    feedback = read_feedback([*rows, rows[3] | {"split": "test"}])
    pooled = pooled_opinions(feedback, 1, 0.5)
    found = {
        (split, *items): share
        for split, items, (share, _) in zip(pooled.split, pooled.items, pooled.values, strict=True)
    }
    assert found == pytest.approx({(0, 0, 1): (2.5 / 4 + 0.5 / 2) / 2, (0, 0, 2): 0.75, (2, 0, 1): 0.25})
    with pytest.raises(InputError, match=r"data row 1: opposed votes veto both"):
        pooled_opinions(read_feedback(rows[1:2] + rows[3:4]), 0, 0)


def test_modules_can_share_a_datamodule(language):
    rows = [{"prompt": "a", "annotator": w, "chosen": c, "rejected": r} for w, c, r in ("xab", "yab", "zba")]
    data, shares = data_of(rows), []
    for alpha in (1, -math.inf):
        (module := POPDPO(alpha, backbone=BackboneConfig(language, 0.5))).prepare(data)
        shares.append(module.rows.feedback.values[0, 0])
    assert data.feedback.kind == "comparisons" and len(data.feedback) == 3
    assert shares == pytest.approx([(5 + 5 + 1) / 18, 0.5])


def planted_votes(groups=3, annotators=9, labels=24):
    """Group g likes word g, and minds the others."""
    generator, rows = np.random.default_rng(0), []
    for who in range(annotators):
        for _ in range(labels):
            liked, other = (
                words.WORDS[who % groups],
                generator.choice(np.delete(words.WORDS[:4], who % groups)),
            )
            prompt = " ".join(generator.choice(words.WORDS, 2))
            pair = (liked, other) if generator.random() < 0.9 else (other, liked)
            rows.append({"prompt": prompt, "chosen": pair[0], "rejected": pair[1], "annotator": str(who)})
    return rows


@pytest.mark.parametrize(("start", "groups"), [("words", 3), ("partition", 3), ("annotator", 2)])
def test_cluster_dpo_finds_planted_groups_and_serves_each_better_than_pooled_dpo(start, groups, language):
    seed_everything(0, verbose=False)
    settings = {"beta": 0.5, "backbone": BackboneConfig(language, 0.5, 8), "optimizer": OptimizerConfig(1e-3)}
    clustered, pooled = ClusterDPO(groups, start=start, **settings), DPO(**settings)
    for module in (clustered, pooled):
        train(module, data_of(planted_votes(groups), batch_size=12), max_epochs=3)
    found = [clustered.finish_fit().annotators[str(who)] for who in range(9)]
    assert adjusted_rand_score(np.arange(9) % groups, found) == 1

    def shares(module, member):
        items = words.as_items(module.policy, "a b", [[2 + word, 1] for word in range(4)])
        return module.policy(items, member).sum((1, 2)).softmax(0)

    for group in range(groups):
        assert shares(clustered, found[group])[group] > shares(pooled, 0)[group] + 0.05


def test_cluster_dpo_starts_near_the_planted_groups_before_any_step(language):
    module = ClusterDPO(4, backbone=BackboneConfig(language, 0.5))
    module.prepare(data_of(planted_votes(groups=4, annotators=20)))
    assert adjusted_rand_score(np.arange(20) % 4, module.membership.cluster) > 0.8


def test_cluster_dpo_starts_on_one_ranking_for_each_cluster_and_refuses_fewer(language):
    def losses(*orders):
        rows = [
            {"prompt": "a", "response": word, "rank": rank, "annotator": str(who)}
            for who, order in enumerate(orders)
            for rank, word in enumerate(order)
        ]
        return watched(ClusterDPO(3, backbone=BackboneConfig(language, 0.5)), data_of(rows)).losses

    assert losses("ab", "ab", "ab") == pytest.approx([math.log(2)], abs=1e-4)
    with pytest.raises(InputError, match="3 clusters need as many annotators, not 2"):
        losses("ab", "ba", "a")


def test_no_cluster_is_left_empty_when_everyone_agrees(language):
    module = ClusterDPO(3, backbone=BackboneConfig(language, 0.5), optimizer=OptimizerConfig(1e-3))
    watch = watched(module, data_of(planted_votes(groups=1, annotators=4, labels=12)))
    assert set(module.finish_fit().annotators.values()) == {0, 1, 2} and np.isfinite(watch.losses).all()
