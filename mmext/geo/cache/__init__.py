"""The machine's one cache of decoded blocks, and reading tiles through it."""
