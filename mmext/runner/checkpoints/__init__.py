"""Where checkpoints are kept, and which one to resume from. May import no other room."""
