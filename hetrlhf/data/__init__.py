"""DataModules and their sampler."""
