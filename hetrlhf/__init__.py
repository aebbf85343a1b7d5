"""RLHF for when annotators disagree."""
