"""A run's records, from a rank to its files and back."""
