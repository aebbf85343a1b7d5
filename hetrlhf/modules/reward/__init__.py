"""The LightningModules that train reward models."""
