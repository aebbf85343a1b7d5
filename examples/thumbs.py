"""A new kind of feedback, thumbs up or down: python examples/thumbs.py TABLE BACKBONE RUN_DIR"""

import sys

import lightning
import torch

from hetrlhf.data import FeedbackDataModule, loader
from hetrlhf.models.backbone import Backbone, BackboneConfig, describe
from hetrlhf.models.linear_head import LinearHead
from hetrlhf.models.reward import RewardModel
from hetrlhf.runs.folder import save


class Thumbs(lightning.LightningModule):
    def __init__(self, backbone: Backbone, people: list[str]) -> None:
        super().__init__()
        head, member_of = LinearHead(backbone.width, len(people)), {p: at for at, p in enumerate(people)}
        self.reward = RewardModel(backbone, head, "annotator", people, member_of)

    def training_step(self, batch: loader.Batch) -> torch.Tensor:
        votes, backbone = batch.feedback.compact(), self.reward.backbone
        representation = describe(votes, backbone(backbone.text.encode(votes)))
        log_odds = self.reward.head(representation, votes.items[:, 0], self.reward.member_of(votes))
        liked = torch.from_numpy(votes.values[:, 0]).to(log_odds)
        return batch.weight * torch.nn.BCEWithLogitsLoss(reduction="sum")(log_odds, liked)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        parts = ((self.reward.backbone, 2e-5), (self.reward.head, 0.03))
        return torch.optim.Adam([{"params": part.parameters(), "lr": rate} for part, rate in parts])


table, name, run_dir = sys.argv[1:]
data = FeedbackDataModule(table, axes=["liked"], validation_share=0)
data.setup()
module = Thumbs(Backbone(BackboneConfig(name)), data.feedback.annotators)
lightning.Trainer(max_epochs=3, default_root_dir=run_dir).fit(module, datamodule=data)
module.reward.summarise(module.reward.backbone.represent(data.feedback), data.feedback)  # for --alpha
save(module.reward, run_dir)
