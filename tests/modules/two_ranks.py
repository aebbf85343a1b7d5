"""Run by test_two_ranks.py: `two_ranks.py BACKBONE OUT`."""

import sys

import torch

from hetrlhf.data import FeedbackDataModule
from hetrlhf.models.backbone import BackboneConfig
from hetrlhf.modules import ClusteredReward
from hetrlhf.modules.optimizer import OptimizerConfig
from tests.tiny import simulated_rows, train


def run(backbone, ranks):
    torch.manual_seed(0)
    rows = simulated_rows(prompts=30)[:37] + simulated_rows("validation", seed=1)[::6]
    module = ClusteredReward(
        backbone=BackboneConfig(backbone, 0.5, pass_tokens=64),
        optimizer=OptimizerConfig(1e-3),
        estimator="plain",
    )
    strategy = "ddp" if ranks > 1 else "auto"
    # Steps of few records leave a rank with nothing now and then.
    train(
        module,
        FeedbackDataModule(rows, batch_size=5),
        devices=ranks,
        strategy=strategy,
        gradient_clip_val=0.01,
    )
    results = module.results["validation"]
    return {
        "weights": {name: weight for name, weight in module.named_parameters() if weight.requires_grad},
        "figures": torch.tensor([results[name] for name in ("records", "accuracy", "log_loss")]),
        "clusters": torch.tensor(list(module.reward_model.clusters.values())),
    }


if __name__ == "__main__":
    outcome = run(sys.argv[1], 2)
    torch.save(outcome, f"{sys.argv[2]}/{torch.distributed.get_rank()}.pt")
