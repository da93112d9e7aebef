"""Diagnoses, as pure functions of what was measured."""
