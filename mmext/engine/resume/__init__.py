"""Brings a run back to a checkpoint's place in the data and the schedules."""
