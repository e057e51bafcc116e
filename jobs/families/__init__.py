"""Families of training pairs, each row kept or rejected for a reason."""
