"""Metrics of reward models."""
