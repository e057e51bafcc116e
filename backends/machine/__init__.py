"""This machine: its cards, weights, processes and containers."""
