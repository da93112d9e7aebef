"""ResilientRunner and the resumable loops. May import any folder but cli, demo and preflight."""
