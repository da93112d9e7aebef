"""The finding for pixels that are computed in vain, because a step's images differ in shape."""

from collections.abc import Iterator, Sequence
from itertools import islice, repeat

import numpy as np

from .finding import Finding

# The least share of the computed pixels that the remedy must be able to save.
_LEAST_GAIN = 0.1

# An image is its height and width as the model gets it, and its file's aspect ratio.
Image = Sequence[float]
# A rank has a list of batches in a step, since it may do the work of several.
Step = Sequence[Sequence[Sequence[Image]]]


def wasted_shares(steps: Sequence[Step]) -> tuple[float, float]:
    """Of the pixels that the ranks have time for: padding, and waiting for the rank with the most."""
    own = sum(height * width for height, width, _ in _images(steps))
    padded = np.array([[sum(map(_padded, batches)) for batches in step] for step in steps])
    total = padded.max(axis=1).sum() * padded.shape[1]
    return (padded.sum() - own) / total, 1 - padded.sum() / total


def padding_waste(steps: Sequence[Step], has_random_sizes: bool, line: str) -> Finding | None:
    """``has_random_sizes`` says whether the pipeline has any that a step could share."""
    padding, waiting = wasted_shares(steps)
    # What would stay, such as the waiting for a source that has larger batches.
    by_ratio = iter(sorted(_images(steps), key=lambda image: image[2]))
    left = sum(wasted_shares(_refilled(steps, repeat((1, 1, 1)) if has_random_sizes else by_ratio)))
    if padding + waiting - left < _LEAST_GAIN:
        return None
    parts = f'{padding:.0%} padding, and {waiting:.0%} waiting for a rank with larger images'
    return Finding(
        'padding_waste',
        0,
        f'{padding + waiting:.0%} of the computed pixels in {len(steps)} steps were wasted '
        f'({parts if len(steps[0]) > 1 else "as padding"}). To give all images of a step one shape, '
        f'which changes the images that meet and can change the score (docs/samplers.md), add to '
        f'the config: {line}',
    )


def _padded(batch: Sequence[Image]) -> float:
    return len(batch) * max(image[0] for image in batch) * max(image[1] for image in batch)


def _images(steps: Sequence[Step]) -> Iterator[Image]:
    return (image for step in steps for batches in step for batch in batches for image in batch)


def _refilled(steps: Sequence[Step], images: Iterator[Image]) -> list[Step]:
    return [[[list(islice(images, len(b))) for b in batches] for batches in step] for step in steps]
