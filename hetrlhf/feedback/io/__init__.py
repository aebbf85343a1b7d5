"""From files, folders and addresses to a table's columns."""
