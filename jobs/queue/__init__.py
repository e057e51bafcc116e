"""Runs jobs durably. Knows no kind of step."""
