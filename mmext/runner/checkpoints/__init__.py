"""Writing checkpoints safely, and choosing one to resume from. May import no other room."""
