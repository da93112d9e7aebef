"""The global random generators of Python, numpy and torch: seeding them, and saving their state."""

import pickle
import random
import struct
from hashlib import blake2b

import numpy as np
import torch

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


class RngState:
    """The state that the global generators have now, the current GPU's included."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._torch = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda)

    def to_bytes(self) -> bytes:
        """For comparing. It leaves the GPU out."""
        return pickle.dumps((self._python, self._numpy, self._torch.numpy()))
