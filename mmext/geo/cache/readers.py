"""A dataset's scenes in arrays, which ranks and workers share, and a reader for each on demand."""

import pickle
from collections.abc import Sequence
from typing import overload

import numpy as np

from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import is_url

from .blocks import BlockCache
from .reader import SceneReader

# The columns of ``Readers.facts``.
BLOCK_WIDTH, BLOCK_HEIGHT, PIXEL_BYTES, DECODED_BYTES, VERSION, REMOTE = range(6)
_KEPT = 4096


def scene_arrays(scenes: Sequence[Scene]) -> dict[str, np.ndarray]:
    pickles = [pickle.dumps(scene) for scene in scenes]
    facts = [(*s.block, s.pixel_bytes, s.decoded_bytes, s.version, is_url(s.path)) for s in scenes]
    return dict(
        scene_bytes=np.frombuffer(b''.join(pickles), np.uint8),
        scene_ends=np.cumsum([0, *map(len, pickles)]),
        scene_facts=np.array(facts, np.int64),
    )


class Readers(Sequence[SceneReader]):
    """From the ``scene_arrays`` among ``arrays``."""

    def __init__(
        self, arrays: dict[str, np.ndarray], cache: BlockCache | None, max_open_files: int
    ) -> None:
        self._bytes, self._ends = arrays['scene_bytes'], arrays['scene_ends']
        self.facts, self.cache, self._max_open_files = arrays['scene_facts'], cache, max_open_files
        self._made: dict[int, SceneReader] = {}
        self._ranges: dict[int, dict] = {}  # Measuring them is slow, so they outlive the readers.

    def __len__(self) -> int:
        return len(self.facts)

    @overload
    def __getitem__(self, number: int) -> SceneReader: ...

    @overload
    def __getitem__(self, number: slice) -> list[SceneReader]: ...

    def __getitem__(self, number: int | slice) -> SceneReader | list[SceneReader]:
        if isinstance(number, slice):
            return [self[one] for one in range(len(self))[number]]
        if (reader := self._made.get(number)) is None:
            number = range(len(self))[number]
            scene = pickle.loads(self._bytes[self._ends[number] : self._ends[number + 1]].data)
            ranges = self._ranges.setdefault(number, {})
            reader = SceneReader(scene, self.cache, self._max_open_files, ranges)
            if len(self._made) >= _KEPT:
                self._made.clear()
            self._made[number] = reader
        return reader
