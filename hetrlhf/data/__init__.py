"""The DataModule and its sampler."""

from hetrlhf.data.datamodule import FeedbackDataModule

__all__ = ["FeedbackDataModule"]
