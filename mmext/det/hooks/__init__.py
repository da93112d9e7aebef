"""The hooks that are added automatically to a run on tiles."""
