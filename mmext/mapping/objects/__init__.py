"""From what tiles saw to objects that each come once. May import no other room of mapping."""
