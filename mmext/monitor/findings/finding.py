"""What every diagnosis has in common."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """A diagnosis. Its message gives the evidence, and then the remedy."""

    kind: str
    rank: int
    message: str
