"""mmdet's colour augmentation, in one pass over the image."""

from functools import lru_cache

import cv2
import numpy as np
from mmdet.datasets.transforms import PhotoMetricDistortion

from mmext.data.shm_pool import shm_pool

# A strip of this many pixels stays in a core's cache through all the operations.
_STRIP_PIXELS = 32_768


class FastPhotoMetricDistortion(PhotoMetricDistortion):
    """``PhotoMetricDistortion``, with its arguments. For one seed, the images differ by rounding.

    The result is laid out channel by channel, so ``PackDetInputs`` need not rearrange it.
    Under ``compact_collate`` it is made in the memory that goes to the rank.
    """

    def transform(self, results: dict) -> dict:
        image = results['img']
        if image.shape[2:] != (3,):
            raise ValueError(
                f'{type(self).__name__} needs the three channels B, G and R, but '
                f'{results.get("img_path", "the image")} has the shape {image.shape}: choose three '
                'bands, or take it out of the pipeline'
            )
        contrast_first, *applied, shift, contrast, saturation, hue, order = self._random_flags()
        shifts, contrasts, saturates, turns, swaps = applied
        shift, contrast = shift if shifts else 0, contrast if contrasts else 1
        before, after = (contrast, 1) if contrast_first else (1, contrast)
        saturation, hue = saturation if saturates else 1, hue if turns else 0
        # The way to HSV and back alters pixels that are negative, even if nothing is done there.
        through_hsv = saturates or turns or shift < 0 or before < 0 or image.dtype.kind != 'u'

        height, width = image.shape[:2]
        planes = shm_pool.empty((3, height, width), np.dtype(np.float32))
        targets = [planes[place] for place in (np.argsort(order) if swaps else range(3))]
        rows = max(1, _STRIP_PIXELS // width)
        scratch = np.empty((2, rows, width, 3), np.float32)
        # RandomFlip leaves a mirrored view, which numpy copies thirty times slower than OpenCV.
        mirrored = image.strides[1] < 0 and image.dtype == np.uint8
        for top in range(0, height, rows):
            strip, spare = scratch[:, : height - top]
            part = image[top : top + rows]
            strip[...] = cv2.flip(part[:, ::-1], 1) if mirrored else part
            if shift:
                strip += shift
            if before != 1:
                strip *= before
            if through_hsv:
                _adjust_in_hsv(strip, spare, hue, saturation)
            if after != 1:
                strip *= after
            cv2.split(strip, [plane[top : top + rows] for plane in targets])
        results['img'] = planes.transpose(1, 2, 0)
        return results


def _adjust_in_hsv(pixels: np.ndarray, hsv: np.ndarray, hue: float, saturation: float) -> None:
    cv2.cvtColor(pixels, cv2.COLOR_BGR2HSV, hsv)
    # Whole rows, since numpy is slow on one channel of three.
    rows, width = hsv.reshape(len(hsv), -1), hsv.shape[1]
    if hue:  # OpenCV brings a hue above 360 round, but not one below 0.
        rows += _row(width, hue % 360, 0, 0)
    if saturation != 1:
        rows *= _row(width, 1, saturation, 1)
    if saturation > 1:
        np.minimum(rows, _row(width, np.inf, 1, np.inf), out=rows)
    cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR, pixels)


@lru_cache(8)
def _row(width: int, *pixel: float) -> np.ndarray:
    return np.tile(np.array(pixel, np.float32), width)
