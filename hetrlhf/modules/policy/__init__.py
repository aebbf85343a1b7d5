"""The LightningModules that train language-model policies."""
