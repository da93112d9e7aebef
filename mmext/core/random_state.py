"""Makes every random draw follow from where training is, so that no generator's state is saved."""

import random
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import torch

from .protocols import Batch

# A seed for each library: numpy and torch would make the same bits from the same seed.
_SEEDS = struct.Struct('<QII')


def seed_generators(purpose: str, *numbers: int) -> None:
    """Seed Python's, numpy's and torch's global generators from nothing but the arguments."""
    key = ' '.join(map(str, (purpose, *numbers))).encode()
    for_python, for_numpy, for_torch = _SEEDS.unpack(blake2b(key, digest_size=_SEEDS.size).digest())
    random.seed(for_python)
    np.random.seed(for_numpy)
    # torch.manual_seed would take over 100 microseconds, to seed devices that are not there.
    torch.default_generator.manual_seed(for_torch)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(for_torch)


@dataclass(frozen=True)
class SeededBatch:
    """A batch's indices, which seed the generators for each sample as the loader comes to it.

    It must not derive from list: pickle iterates over such an object to send it to a worker, which
    would seed the generators of the rank's own process.
    """

    indices: Batch
    seed: int
    step: int
    rank: int

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, place: int) -> int:
        return self.indices[place]

    def __iter__(self) -> Iterator[int]:
        for place, index in enumerate(self.indices):
            seed_generators('sample', self.seed, self.step, self.rank, place)
            yield index
