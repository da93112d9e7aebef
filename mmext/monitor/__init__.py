"""Watches a job, and explains it."""
