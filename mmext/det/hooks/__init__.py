"""The hooks that a run on tiles gets without asking."""
