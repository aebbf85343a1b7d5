"""One Python function per command."""
