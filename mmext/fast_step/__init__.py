"""``resilience.fast_step``: fewer launches and waits, for the same weights. See docs/speed.md."""
