"""FastPhotoMetricDistortion against mmdet's."""

import numpy as np
import pytest
from mmdet.datasets.transforms import PhotoMetricDistortion

import mmext

STRONG = dict(brightness_delta=90, contrast_range=(0.1, 3), saturation_range=(0, 4), hue_delta=170)


@pytest.mark.parametrize('options', [{}, STRONG])
@pytest.mark.parametrize('dtype', ['uint8', 'float32'])
def test_same_image_and_same_random_draws_for_each_seed(dtype, options):
    rng = np.random.default_rng(0)
    stock, fast = PhotoMetricDistortion(**options), mmext.FastPhotoMetricDistortion(**options)
    for seed in range(200):
        # Some are taller than a strip, some are flipped views, and all have dark and grey pixels.
        image = rng.integers(0, 256, (*rng.integers(1, (300, 200)), 3)).astype(dtype)
        image[::3] //= 8
        image[1::7] = image[1::7, :, :1]
        image = image[:: rng.choice([1, -1]), :: rng.choice([1, -1])]
        before, outcomes = image.copy(), []
        for step in (stock, fast):
            np.random.seed(seed)
            outcomes.append((step(dict(img=image))['img'], np.random.rand()))
        (expected, next_draw), (found, our_next_draw) = outcomes
        assert found.dtype == expected.dtype and our_next_draw == next_draw
        np.testing.assert_allclose(found, expected, rtol=0, atol=0.01)
        np.testing.assert_array_equal(image, before)


@pytest.mark.parametrize('shape', [(8, 8), (8, 8, 1), (8, 8, 4)])
def test_other_channels_are_refused(shape):
    with pytest.raises(ValueError, match=r'three channels .* a\.tif has the shape \(8, 8'):
        mmext.FastPhotoMetricDistortion()(dict(img=np.zeros(shape), img_path='a.tif'))
