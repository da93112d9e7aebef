"""The order of samples, and their batches."""
