import numpy as np
import pytest
import shapely
from pycocotools import mask as coco_mask

from mmext.geo.targets.rle import rle_pixels
from mmext.geo.targets.rotation import corners_around
from tests.support.spots import slanted


@pytest.mark.parametrize('degrees', [20, 45, 70, 110, 160])
def test_the_box_of_a_cut_object_lies_along_the_object(degrees):
    """The smallest box around such a corner may just as well lie along the tile's edge."""
    part = slanted(0, 50, 30, 28, degrees) & shapely.box(0, 0, 100, 100)
    corners = np.reshape(corners_around([shapely.get_coordinates(part).ravel()], 100, 100), (4, 2))
    across, down = corners[1] - corners[0]
    assert np.degrees(np.arctan2(down, across)) % 90 == pytest.approx(degrees % 90, abs=0.01)
    assert shapely.Polygon(corners).buffer(0.01).covers(part)


@pytest.mark.parametrize('share', [0, 0.02, 0.5, 1])
def test_run_lengths_give_the_pixels_that_pycocotools_has_encoded(share):
    pixels = (np.random.default_rng(0).random((37, 301)) < share).astype(np.uint8)
    assert (rle_pixels(coco_mask.encode(np.asfortranarray(pixels))) == pixels).all()
