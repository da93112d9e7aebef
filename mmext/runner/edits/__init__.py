"""What a resume does about a config that has been edited. May import no other room."""
