"""Overlapping tiles become one map."""

import numpy as np
import pytest
import torch

from mmext.geo.stitching.blending import NO_CLASS, Votes, blend, class_probabilities
from tests.support.cover import patches
from tests.support.scenes import cut

WINDOWS = [(col, row, 64, 64) for row in (0, 48, 96) for col in (0, 48, 96)]
AREA = 0, 0, 160, 160


def sure_of(classes, count=3):
    return torch.nn.functional.one_hot(torch.tensor(classes).long(), count).permute(2, 0, 1).float()


def test_a_mistake_at_a_tiles_edge_is_outvoted():
    truth, tiles = patches(160, 160), []
    for window in WINDOWS:
        guess = (cut(truth, window) + 1) % 3
        guess[3:-3, 3:-3] = cut(truth, window)[3:-3, 3:-3]
        tiles.append(Votes.of(sure_of(guess), window))
    np.testing.assert_array_equal(blend(tiles, AREA)[3:-3, 3:-3], truth[3:-3, 3:-3])


def test_neither_the_order_nor_the_blocks_nor_storing_change_the_map():
    noise = torch.Generator().manual_seed(0)
    tiles = [Votes.of(torch.rand(5, 64, 64, generator=noise).softmax(0), w) for w in WINDOWS]
    whole, stored = blend(tiles, AREA), [Votes.from_bytes(t.to_bytes()) for t in tiles[::-1]]
    assert len(np.unique(whole)) == 5
    for block in ((0, 0, 50, 160), (50, 7, 110, 100), (159, 159, 1, 1)):
        np.testing.assert_array_equal(blend(stored, block), cut(whole, block))


@pytest.mark.parametrize('alone', [None, np.ones((64, 64), bool)])
def test_a_lone_tile_keeps_its_best_class_however_narrow_the_lead(alone):
    logits = torch.rand(200, 64, 64, generator=torch.Generator().manual_seed(0)) / 1000
    best, valid = logits.argmax(0, keepdim=True), np.tri(64, dtype=bool)
    votes = Votes.of(class_probabilities(logits, best), WINDOWS[0], valid, alone)
    np.testing.assert_array_equal(blend([votes], WINDOWS[0]), np.where(valid, best[0], NO_CLASS))


def test_a_binary_heads_threshold_decides():
    sigmoid = torch.linspace(0, 1, 64).expand(1, 64, 64)
    votes = Votes.of(class_probabilities(sigmoid, (sigmoid > 0.3).float()), WINDOWS[0])
    np.testing.assert_array_equal(blend([votes], WINDOWS[0]), sigmoid[0] > 0.3)


def test_scores_that_are_not_finite_give_no_map():
    with pytest.raises(ValueError, match=r'not finite for the tile at \(48, 0\)'):
        Votes.of(torch.full((2, 64, 64), torch.nan), WINDOWS[1])
