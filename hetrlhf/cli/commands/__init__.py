"""One module per command, with its arguments and what it prints."""
