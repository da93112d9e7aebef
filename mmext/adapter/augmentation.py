"""Random moves of a tile that suit a view from above, with any number of bands."""

import math
from collections.abc import Sized

import cv2
import numpy as np
from mmcv.transforms import BaseTransform

from mmext.compat.classes import loaded_classes
from mmext.core.options import share

_UPRIGHT = 'mmdet.structures.bbox.HorizontalBoxes'
_TRANSPOSED = {
    _UPRIGHT: [1, 0, 3, 2],
    'mmrotate.structures.RotatedBoxes': [1, 0, 3, 2, 4],
    'mmrotate.structures.QuadriBoxes': [1, 0, 7, 6, 5, 4, 3, 2],
}
_MOST_CHANNELS = 4  # That OpenCV's cubic interpolation takes at once.
_MIN_VISIBLE = 0.4  # A box that is turned further out of the tile is ignored.


class RandomTranspose(BaseTransform):
    """Swaps rows and columns. With ``RandomFlip``, a tile then lies in any of its eight ways.

    mmdet's ``Rotate`` would cut the corners off a tile that is not square.
    """

    def __init__(self, prob: float = 0.5) -> None:
        self.prob = share(prob, 'prob')

    def transform(self, results: dict) -> dict:
        if np.random.random() >= self.prob:
            return results
        for key in {'img', 'gt_seg_map'} & set(results):
            results[key] = np.ascontiguousarray(results[key].swapaxes(0, 1))
        results['img_shape'] = results['img'].shape[:2]
        if (boxes := results.get('gt_bboxes')) is not None:
            results['gt_bboxes'] = _transposed(boxes)
        if (masks := results.get('gt_masks')) is not None:
            swapped: np.ndarray | list
            if isinstance(masks.masks, np.ndarray):
                swapped = np.ascontiguousarray(masks.masks.swapaxes(1, 2))
            else:
                swapped = [[r.reshape(-1, 2)[:, ::-1].ravel() for r in own] for own in masks.masks]
            results['gt_masks'] = type(masks)(swapped, masks.width, masks.height)
        return results

    def __repr__(self) -> str:
        return f'{type(self).__name__}(prob={self.prob})'


def _transposed(boxes: Sized) -> Sized:
    if isinstance(boxes, np.ndarray):
        return boxes[:, [1, 0, 3, 2]]
    for name, columns in _TRANSPOSED.items():
        if isinstance(boxes, kinds := loaded_classes(name)):
            numbers = vars(boxes)['tensor'][:, columns]
            numbers[:, 4:5] *= -1 if len(columns) == 5 else 1  # A mirror reverses the angle.
            return kinds[0](numbers)
    raise TypeError(f'RandomTranspose takes upright or rotated boxes, not {type(boxes).__name__}')


class RandomTurn(BaseTransform):
    """Turns a tile by any angle and zooms it, for the boxes around point labels.

    A box follows its centre and keeps its size, where mmdet's ``Rotate`` would enlarge it. The
    corners that come into view are 0.

    Args:
        degrees: The largest turn, either way. With flips and transposition, 45 gives every angle.
        zoom: The tile is enlarged or shrunk by a factor of up to 1 + ``zoom``.
    """

    def __init__(self, prob: float = 0.75, degrees: float = 45, zoom: float = 0.15) -> None:
        if not isinstance(degrees, int | float) or not 0 <= degrees <= 180:
            raise ValueError(f'degrees={degrees!r} must be from 0 to 180')
        self.prob, self.degrees, self.zoom = share(prob, 'prob'), degrees, share(zoom, 'zoom')

    def transform(self, results: dict) -> dict:
        boxes = results.get('gt_bboxes')
        if {'gt_masks', 'gt_seg_map'} & set(results) or not isinstance(
            boxes, loaded_classes(_UPRIGHT)
        ):
            raise ValueError(
                "RandomTurn moves only the upright boxes of mmdet's LoadAnnotations, and no masks: "
                'put it after that, or take it out of the pipeline'
            )
        if np.random.random() >= self.prob:
            return results
        image = np.atleast_3d(results['img'])
        height, width, channels = image.shape
        matrix = cv2.getRotationMatrix2D(
            ((width - 1) / 2, (height - 1) / 2),
            np.random.uniform(-self.degrees, self.degrees),
            (1 + self.zoom) ** np.random.uniform(-1, 1),
        )
        groups = np.array_split(image, math.ceil(channels / _MOST_CHANNELS), axis=2)
        results['img'] = np.dstack(
            [cv2.warpAffine(one, matrix, (width, height), flags=cv2.INTER_CUBIC) for one in groups]
        )
        _move_boxes(results, matrix, (height, width))
        return results

    def __repr__(self) -> str:
        return f'{type(self).__name__}(prob={self.prob}, degrees={self.degrees}, zoom={self.zoom})'


def _move_boxes(results: dict, matrix: np.ndarray, shape: tuple[int, int]) -> None:
    boxes = results['gt_bboxes'].clone()
    centres = boxes.centers.numpy() - 0.5  # OpenCV counts from the middle of the first pixel.
    shifts = centres @ matrix[:, :2].T + matrix[:, 2] - centres
    boxes.tensor += boxes.tensor.new_tensor(np.tile(shifts, 2))
    whole = boxes.areas
    boxes.clip_(shape)
    visible = (boxes.areas / whole).numpy()
    kept = visible > 0
    results['gt_bboxes'] = boxes[kept]
    results['gt_bboxes_labels'] = results['gt_bboxes_labels'][kept]
    results['gt_ignore_flags'] = (results['gt_ignore_flags'] | (visible < _MIN_VISIBLE))[kept]
