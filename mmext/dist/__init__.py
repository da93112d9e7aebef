"""A job's processes: their environment, their store, their signals and their devices."""
