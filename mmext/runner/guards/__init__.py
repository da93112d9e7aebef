"""What keeps a job going, or stops it in good order. May import the room checkpoints."""
