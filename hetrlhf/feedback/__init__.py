"""Feedback records: reading, splitting and simulating them."""
