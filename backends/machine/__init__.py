"""This machine's cards and weights."""
