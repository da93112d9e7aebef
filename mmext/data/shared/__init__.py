"""Builds a dataset's index once a machine, and stores it."""
