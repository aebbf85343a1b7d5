"""What a step is made of, in one process: clipping, recomputed layers, the reference, and the rows."""

import lightning
import pytest
import torch

from hetrlhf import InputError
from hetrlhf.data import FeedbackDataModule
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.config import BackboneConfig
from hetrlhf.models.policy import REFERENCE, Policy
from hetrlhf.models.policy.sampling import sample
from hetrlhf.modules import SFT, AxesReward, PooledReward
from hetrlhf.modules.policy.offline import PreviewConfig
from tests.tiny import simulated_rows, train


class Unclipped(lightning.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.weights = [torch.nn.Parameter(p.clone()) for p in module.parameters() if p.requires_grad]
        for copy, weight in zip(
            self.weights, (p for p in module.parameters() if p.requires_grad), strict=True
        ):
            copy.grad = weight.grad.clone()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_the_fused_optimiser_gets_what_torch_would_clip_to(tiny_model, algorithm, precision):
    module, seen = PooledReward(BackboneConfig(tiny_model(), 0.5)), Unclipped()
    options = {"gradient_clip_val": 1e-3, "gradient_clip_algorithm": algorithm, "precision": precision}
    trainer = train(module, FeedbackDataModule(simulated_rows()), callbacks=[seen], max_steps=1, **options)
    assert max(weight.grad.abs().max() for weight in seen.weights) > 2e-3
    getattr(torch.nn.utils, f"clip_grad_{algorithm}_")(seen.weights, 1e-3)
    (optimizer,) = trainer.optimizers
    assert optimizer.defaults["fused"]
    moments = [optimizer.state[p]["exp_avg"] for p in module.parameters() if p.requires_grad]
    torch.testing.assert_close(moments, [0.1 * weight.grad for weight in seen.weights], atol=1e-12, rtol=1e-4)


@pytest.mark.parametrize("held_tokens", [0, 8192])
def test_a_recomputed_layer_runs_with_the_adapter_that_it_had(tiny_model, held_tokens):
    folder = tiny_model(language_head=True)

    def gradients(recomputes):
        torch.manual_seed(0)
        settings = {"held_tokens": held_tokens, "activation_checkpointing": recomputes}
        policy = Policy(BackboneConfig(folder, 0.5, 2, **settings), ["a", "b"])
        trained = [torch.nn.init.normal_(p, std=0.1) for p in policy.parameters() if p.requires_grad]
        items, runs = policy.text.encode(read_feedback(simulated_rows(labels=1))), []
        loss = policy(items, 0).sum() - 2 * policy(items, 1).sum()
        policy(items, REFERENCE)
        policy.model.model.layers[2].self_attn.register_forward_hook(lambda *_: runs.append(True))
        return torch.autograd.grad(loss, trained), len(runs)

    (plain, plain_runs), (recomputed, runs) = gradients(False), gradients(True)
    assert runs == plain_runs + 2
    torch.testing.assert_close(recomputed, plain)


def test_an_untrained_policy_and_its_reference_draw_the_same_samples(tiny_model):
    policy = Policy(BackboneConfig(tiny_model(language_head=True), 0.5))
    own, reference = (
        sample(policy, ["Plan a trip.", "Oslo"], 2, 8, [[0], [1]], side) for side in (0, REFERENCE)
    )
    assert own.items == reference.items


def test_other_columns_do_not_change_what_sft_learns_from(tiny_model):
    rows = [
        {"prompt": "p", "response": "x" * at, "grammar": at % 2 or None, "split": "train"}
        for at in range(1, 7)
    ]
    data, backbone = FeedbackDataModule(rows), BackboneConfig(tiny_model(language_head=True))
    modules = [AxesReward(backbone), SFT(PreviewConfig(0), backbone=backbone)]
    for module in modules:
        train(module, data)
    assert [module.counts["train_records"] for module in modules] == [3, 6]


def test_sft_will_not_learn_the_last_ranked_responses():
    rows = [{"prompt": "p", "response": text, "rank": rank} for rank, text in enumerate("ab")]
    with pytest.raises(InputError, match="whatever its 'rank'"):
        SFT().prepare(FeedbackDataModule([row | {"split": "train"} for row in rows]))
