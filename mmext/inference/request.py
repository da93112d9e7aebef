"""What is asked of ``predict``, and what comes of it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal, NamedTuple

from mmengine.config import Config

from mmext.geo.io.find_scenes import SceneSpec

Stage = Literal['Scenes', 'Tiles', 'Merging', 'Writing', 'Drawing']
OnProgress = Callable[[Stage, int, int | None], None]  # How many are done, and how many there are.


@dataclass(frozen=True)
class PredictRequest:
    """The fields are the arguments of ``predict_scenes``."""

    config: Config
    checkpoint: str
    scenes: SceneSpec
    output: Path
    score_thr: float
    boxes_only: bool
    aoi: str | os.PathLike | Literal[False] | None
    resume: bool
    skip_bad: bool
    points: bool
    format: str | None
    picture: Path | None
    separate: bool
    as_is: bool
    merge_dates: bool

    @classmethod
    def of(cls, given: Mapping) -> 'PredictRequest':
        """``given`` may have other names too, and paths as texts."""
        own = {field.name: given[field.name] for field in fields(cls)}
        own.update(checkpoint=os.fspath(own['checkpoint']), output=Path(own['output']))
        own['picture'] = Path(own['picture']) if own['picture'] else None
        return cls(**own)


class PredictOutcome(NamedTuple):
    detections: int
    skipped: int  # Scenes, in whole or in part.
    listing: Path  # Of those.
