"""What the checks of a run ask of ``CachedRasterDataset``, which itself imports them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol, runtime_checkable

from mmengine.dataset import Compose

from mmext.geo.cache.reader import SceneReader
from mmext.geo.io.encoding import Encoding
from mmext.geo.io.view import View
from mmext.geo.tiling.layout import SceneArea
from mmext.geo.tiling.split import GroundSplit


@runtime_checkable
class ReadsScenes(Protocol):
    readers: Sequence[SceneReader]
    view: View
    split: GroundSplit | None
    division: int  # The same for the two parts of one division of the same ground.
    erases_ignored: bool
    encodings: Mapping[Encoding, str]  # A scene's name for each. Empty if they do not matter.

    @property
    def pipeline(self) -> Compose: ...

    def will_be_scored(self, place: int, mosaics: Sequence[int]) -> None: ...

    def scene_id(self, reader: SceneReader) -> int: ...

    def covered(self) -> Iterator[SceneArea]: ...

    def shows_unsurveyed_ground(self) -> bool: ...
