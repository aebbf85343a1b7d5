"""Confidence sets, pessimism and mechanism design."""
