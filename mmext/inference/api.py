"""Whole scenes in, a map out."""

import copy
import os
from collections.abc import Callable
from typing import Literal

from mmengine.config import Config

from mmext.core.options import share
from mmext.engine.checkpoint.work_folder import checkpoint_of
from mmext.evaluation.threshold import DEFAULT_SCORE_THR
from mmext.export.model_file import ModelFile
from mmext.geo.io.find_scenes import SceneSpec

from .predictor import Predictor
from .request import PredictRequest, Stage


def predict_scenes(
    config: Config | str | os.PathLike | None,
    checkpoint: str | os.PathLike,
    scenes: SceneSpec,
    output: str | os.PathLike,
    score_thr: float = DEFAULT_SCORE_THR,
    boxes_only: bool = False,
    progress: Callable[[int, int], None] | None = None,
    aoi: str | os.PathLike | Literal[False] | None = None,
    *,
    resume: bool = False,
    skip_bad: bool = False,
    points: bool = False,
    format: str | None = None,
    picture: str | os.PathLike | None = None,
    separate: bool = False,
    as_is: bool = False,
    merge_dates: bool = False,
) -> int:
    """Map ``scenes`` to ``output``. Returns the number of features, or of pixels with a class.

    It runs ``mmext predict`` in this process, and the options are that command's flags.
    ``progress`` is called with the number of tiles done and the total.

    Args:
        config: None takes all from ``checkpoint``, which may be a file from ``mmext export``.
        checkpoint: A work folder stands for its best.
        score_thr: By default the threshold that validation stored in the checkpoint, or else 0.3.
        aoi: The area to map. By default the config's, and with False all of the scenes.
        skip_bad: If a scene was left out, ``OUTPUT.skipped.txt`` exists afterwards.
    """
    arguments = dict(locals())

    def report_tiles(stage: Stage, done: int, total: int | None) -> None:
        if progress and total and stage == 'Tiles':
            progress(done, total)

    share(score_thr, 'score_thr')
    checkpoint, model_file = checkpoint_of(os.fspath(checkpoint)), None
    if config is None:
        config = (model_file := ModelFile.open(checkpoint)).config()
    config = copy.deepcopy(config) if isinstance(config, Config) else Config.fromfile(config)
    request = PredictRequest.of(
        dict(arguments, config=config, checkpoint=checkpoint, model_file=model_file)
    )
    return Predictor(request, report_tiles).complete().size
