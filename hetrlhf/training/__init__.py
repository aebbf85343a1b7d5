"""What every LightningModule leans on: strategy, checkpoints, steps in parts, logging and callbacks."""
