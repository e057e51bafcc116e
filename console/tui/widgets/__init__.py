"""Widgets that know nothing of a lab."""
