"""What a dataset knows once it has read its annotations, in a form that processes can share."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np


class Index(NamedTuple):
    arrays: dict[str, np.ndarray]  # The bulk. A machine holds one read-only copy of these.
    state: dict[str, object]  # The rest, which is pickled, and which each rank has for itself.


# Is called with each file, folder or URL before that is read, whether or not it exists.
DependsOn = Callable[[str], None]
BuildIndex = Callable[[DependsOn], Index]


@runtime_checkable
class BuildsIndex(Protocol):
    """A dataset with an index of its own kind. ``SharedDataset`` takes this method's place."""

    def obtain_index(self, options: dict[str, object], build: BuildIndex) -> Index:
        """``build``'s result, which must follow from ``options`` and the files that it names."""
