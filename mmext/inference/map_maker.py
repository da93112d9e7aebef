"""What the first process does with the tiles' results, whatever the model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from mmext.geo.io.scene import Scene

from .request import PredictRequest
from .tasks import PlannedScene
from .trained_model import TrainedModel

Model = TypeVar('Model', bound=TrainedModel)
SceneResults = Iterator[tuple[int, Iterator[bytes]]]  # By the place of each planned scene.


class Draft(NamedTuple):
    """A whole map, whose files do not have their names yet."""

    paths: list[Path]
    size: int  # Its features, or the pixels that have a class.
    summary: str


class MapMaker(ABC, Generic[Model]):
    """The constructor refuses a request that does not suit the model, before that is loaded."""

    def __init__(self, request: PredictRequest) -> None:
        self._request = request
        self.is_by_file = request.separate  # Nothing crosses the edge of a file.

    @abstractmethod
    def misfits(self, files: Sequence[Scene]) -> dict[Scene, ValueError]:
        """The files that the output cannot hold, each with its error."""

    @abstractmethod
    def expect(self, planned: Sequence[PlannedScene], model: Model) -> list[Path]:
        """Raises if the map cannot be written. Returns the files that it will replace."""

    @abstractmethod
    def write(self, scratch: Path, results: SceneResults) -> Draft:
        """The work of the merger's process."""

    @abstractmethod
    def put_in_place(self, draft: Draft) -> None: ...

    @abstractmethod
    def draw(self, picture: Path, scratch: Path) -> None:
        """From what ``write`` has left in ``scratch``."""
