"""What a running rank can measure, or ask of the others."""
