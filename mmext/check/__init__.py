"""`mmext check`: forecasts a job's memory, or tries every sample of its data."""
