"""The kinds of candidate."""
