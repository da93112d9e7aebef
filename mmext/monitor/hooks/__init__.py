"""The hooks that a config can name."""
