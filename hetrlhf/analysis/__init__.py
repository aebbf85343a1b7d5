"""Significance, diagnostics and the report."""
