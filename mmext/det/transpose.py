"""An augmentation for images from above, which have no up."""

import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.structures.bbox import HorizontalBoxes, autocast_box_type
from mmdet.structures.mask import BitmapMasks, PolygonMasks

from mmext.core.options import share


class RandomTranspose(BaseTransform):
    """Swaps rows and columns. With ``RandomFlip``, a tile then lies in any of its eight ways.

    mmdet's ``Rotate`` would cut the corners off a tile that is not square.
    """

    def __init__(self, prob: float = 0.5) -> None:
        self.prob = share(prob, 'prob')

    @autocast_box_type()
    def transform(self, results: dict) -> dict:
        if np.random.random() >= self.prob:
            return results
        for key in {'img', 'gt_seg_map'} & set(results):
            results[key] = np.ascontiguousarray(results[key].swapaxes(0, 1))
        results['img_shape'] = results['img'].shape[:2]
        if (boxes := results.get('gt_bboxes')) is not None:
            if not isinstance(boxes, HorizontalBoxes):
                raise TypeError(f'RandomTranspose takes upright boxes, not {type(boxes).__name__}')
            results['gt_bboxes'] = HorizontalBoxes(boxes.tensor[:, [1, 0, 3, 2]])
        if isinstance(masks := results.get('gt_masks'), BitmapMasks):
            swapped = np.ascontiguousarray(masks.masks.swapaxes(1, 2))
            results['gt_masks'] = BitmapMasks(swapped, masks.width, masks.height)
        elif masks is not None:
            rings = [[ring.reshape(-1, 2)[:, ::-1].ravel() for ring in own] for own in masks.masks]
            results['gt_masks'] = PolygonMasks(rings, masks.width, masks.height)
        return results

    def __repr__(self) -> str:
        return f'{type(self).__name__}(prob={self.prob})'
