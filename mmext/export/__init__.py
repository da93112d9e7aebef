"""A trained model as one file, which needs no config and runs no code."""
