"""Writes checkpoints, keeps them, and finds the newest."""
