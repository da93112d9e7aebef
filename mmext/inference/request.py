"""The arguments and the outcome of ``predict``."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal, NamedTuple

from mmengine.config import Config

from mmext.export.model_file import ModelFile
from mmext.geo.io.find_scenes import SceneSpec

Stage = Literal['Scenes', 'Tiles', 'Merging', 'Writing', 'Drawing']
OnProgress = Callable[[Stage, int, int | None], None]  # Gets the count done, and the total.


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
    model_file: ModelFile | None  # The checkpoint, if the config has come from it.

    @classmethod
    def of(cls, given: Mapping) -> 'PredictRequest':
        """Ignores other keys of ``given``, whose paths may be strings."""
        values = {field.name: given[field.name] for field in fields(cls)}
        values.update(checkpoint=os.fspath(values['checkpoint']), output=Path(values['output']))
        values['picture'] = Path(values['picture']) if values['picture'] else None
        return cls(**values)


class PredictOutcome(NamedTuple):
    size: int  # The map's features, or its pixels that have a class.
    summary: str
    skipped: int  # Scenes, in whole or in part.
    listing: Path  # The file that lists the skipped scenes.
