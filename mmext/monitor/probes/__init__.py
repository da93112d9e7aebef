"""What a running rank can measure or ask of the others. May import no other room of monitor."""
