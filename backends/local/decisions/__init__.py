"""Trained Decisions: fitting them, and running them."""
