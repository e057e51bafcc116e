"""The lab's SQLite database."""
