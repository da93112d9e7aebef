"""From a dataset to a batch."""
