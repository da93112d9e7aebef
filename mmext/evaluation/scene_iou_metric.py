"""mmseg's figures, for whole scenes instead of tiles."""

from collections.abc import Sequence

import numpy as np
from mmengine.evaluator import BaseMetric

from mmext.core.log import get_logger, text_table
from mmext.core.options import positive_number, true_or_false
from mmext.core.protocols import DataBatch
from mmext.geo.stitching.blending import NO_CLASS

from .class_maps import ClassMaps, ClassTile, class_maps

_COLUMNS = dict(
    mIoU=('IoU', 'Acc'), mDice=('Dice', 'Acc'), mFscore=('Fscore', 'Precision', 'Recall')
)


class SceneIoUMetric(BaseMetric):
    """Blends the tiles as ``mmext predict`` does, and scores each pixel of ground once.

    Args:
        iou_metrics, nan_to_num, beta: As in mmseg's ``IoUMetric``, whose keys this gives.
        classwise: Also give each class's figures, under keys such as ``IoU.water``.
    """

    default_prefix = ''
    kept_scenes: list[ClassMaps] | None = None  # If set to a list, rank 0 puts the scenes in it.

    def __init__(
        self,
        iou_metrics: str | Sequence[str] = ('mIoU',),
        nan_to_num: float | None = None,
        beta: float = 1,
        classwise: bool = False,
        collect_device: str = 'cpu',
        prefix: str | None = None,
    ) -> None:
        super().__init__(collect_device, prefix)
        names = [iou_metrics] if isinstance(iou_metrics, str) else list(iou_metrics)
        if not names or set(names) - set(_COLUMNS):
            raise ValueError(f'iou_metrics={iou_metrics!r} must be some of {list(_COLUMNS)}')
        self._columns = list(dict.fromkeys(column for name in names for column in _COLUMNS[name]))
        self.nan_to_num, self.beta = nan_to_num, positive_number(beta, 'beta')
        self.classwise = true_or_false(classwise, 'classwise')
        self.confusion_matrix: np.ndarray | None = None  # The last, with a row for each true class.

    def process(self, data_batch: DataBatch, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            if 'true_classes' not in sample:
                raise ValueError(
                    f'SceneIoUMetric got {sample.get("img_path")}, which is not a tile of a '
                    'CachedRasterSegDataset with an ann_file: give it one, or use IoUMetric'
                )
            self.results.append(ClassTile.of(sample))

    def compute_metrics(self, results: list[ClassTile]) -> dict[str, float]:
        classes, scenes = list(map(str, self.dataset_meta['classes'])), class_maps(results)
        if self.kept_scenes is not None:
            self.kept_scenes[:] = scenes
        self.confusion_matrix = matrix = _confusion(scenes, len(classes))
        figures = self._by_class(matrix)
        _log(classes, figures, matrix)
        metrics = dict(aAcc=matrix.trace() / matrix.sum())
        metrics |= {f'm{name}': np.nanmean(values) for name, values in figures.items()}
        for name, values in figures.items() if self.classwise else ():
            metrics |= {f'{name}.{label}': v for label, v in zip(classes, values, strict=True)}
        return {key: float(np.round(100 * value, 2)) for key, value in metrics.items()}

    def _by_class(self, matrix: np.ndarray) -> dict[str, np.ndarray]:
        """NaN where a figure is not defined, as for a class that is neither there nor predicted."""
        hits, true, predicted = matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)
        with np.errstate(invalid='ignore'):
            precision, recall, square = hits / predicted, hits / true, self.beta**2
            figures = dict(
                IoU=hits / (true + predicted - hits),
                Acc=recall,
                Dice=2 * hits / (true + predicted),
                Fscore=(1 + square) * precision * recall / (square * precision + recall),
                Precision=precision,
                Recall=recall,
            )
        undefined = np.nan if self.nan_to_num is None else self.nan_to_num
        return {name: np.nan_to_num(figures[name], nan=undefined) for name in self._columns}


def _confusion(scenes: Sequence[ClassMaps], count: int) -> np.ndarray:
    side = NO_CLASS + 1
    pairs = np.zeros(side**2, np.int64)
    for scene in scenes:
        for predicted, truth in map(scene.read, scene.blocks()):
            pairs += np.bincount((truth * np.uint16(side) + predicted).ravel(), minlength=side**2)
    matrix = pairs.reshape(side, side)[:NO_CLASS, :NO_CLASS]
    if not matrix.any():
        raise ValueError(
            'SceneIoUMetric has no pixel with a label to score: look at the tiles with '
            '`mmext browse --split val`, and check the aoi and the split'
        )
    if (largest := np.flatnonzero(matrix.any(axis=0))[-1]) >= count:
        raise ValueError(
            f'the model has predicted class number {largest}, but the dataset has only {count} '
            "classes: correct num_classes, or the dataset's metainfo"
        )
    return matrix[:count, :count]


def _log(classes: list[str], figures: dict[str, np.ndarray], matrix: np.ndarray) -> None:
    true, logger = matrix.sum(axis=1), get_logger()
    lines = [
        [name, *(f'{100 * values[n]:.2f}' for values in figures.values()), f'{true[n]:,}']
        for n, name in enumerate(classes)
    ]
    logger.info('By class:\n' + text_table(['class', *figures, 'pixels'], lines))
    rows = [[name, *(f'{n:,}' for n in row)] for name, row in zip(classes, matrix, strict=True)]
    logger.info(
        'Confusion matrix, in pixels:\n' + text_table(['true \\ predicted', *classes], rows)
    )
    if absent := [name for name, count in zip(classes, true, strict=True) if not count]:
        logger.warning(f'The scored ground has no pixel of {absent}, so nothing tests them')
