"""``SceneIoUMetric`` gives mmseg's figures for the whole map, with each pixel of ground once."""

import numpy as np
import pytest
import torch
from mmengine.registry import MODELS
from mmseg.evaluation import IoUMetric
from rasterio import Affine
from shapely import box

import mmext
from tests.support.cover import (
    CLASSES,
    BrightestBand,
    imagery_of,
    patches,
    seg_config,
    write_classes,
)
from tests.support.ranks import run_ranks
from tests.support.runs import build, log_text
from tests.support.scenes import TRANSFORM, write_labels, write_scene

ALL = ['mIoU', 'mDice', 'mFscore']
TRUTH = patches(200, 150)
TRUTH[40:60, 30:90] = 255
SHOWN = np.roll(patches(200, 150), 3, axis=1)  # What the imagery has, and the model says.


@MODELS.register_module(force=True)
class BrightestBandForDdp(BrightestBand):
    def __init__(self):
        super().__init__()
        self.for_ddp = torch.nn.Linear(1, 1)


@pytest.fixture(autouse=True)
def _labels(tmp_path):
    write_classes(tmp_path / 'cover.tif', TRUTH)


def write_part(path, left=0, right=200, shift=0.0, **profile):
    place = TRANSFORM * Affine.translation(left + shift, 0)
    write_scene(path, pixels=imagery_of(SHOWN)[:, left:right], transform=place, **profile)


def score(root, metric=None, **dataset):
    config = seg_config(root, bands=[1, 2, 3], **dataset)
    config['model'] = dict(type='BrightestBandForDdp')
    config['test_evaluator'] = dict(type='SceneIoUMetric', **metric or {})
    runner = build(root / 'run', config)
    return runner.test(), runner.test_evaluator.metrics[0].confusion_matrix


def mmsegs(predicted, truth, **options):
    metric = IoUMetric(**options)
    metric.dataset_meta = dict(classes=CLASSES)
    maps = (dict(data=torch.tensor(classes).long()) for classes in (predicted, truth))
    metric.process({}, [dict(zip(('pred_sem_seg', 'gt_sem_seg'), maps, strict=True))])
    return pytest.approx(dict(metric.compute_metrics(metric.results)), abs=1e-4)


def confusion(predicted, truth):
    return [[((truth == t) & (predicted == p)).sum() for p in range(3)] for t in range(3)]


@pytest.mark.parametrize('overlap', [0, 16, 48])
def test_equals_mmsegs_on_the_whole_map(tmp_path, overlap, monkeypatch):
    monkeypatch.setattr('mmext.evaluation.class_maps._BLOCK', 90)
    write_part(tmp_path / 'scenes/a.tif')
    options = dict(iou_metrics=ALL, beta=2)
    figures, matrix = score(tmp_path, options, overlap=overlap)
    assert figures == mmsegs(SHOWN, TRUTH, **options) and 50 < figures['mIoU'] < 90
    assert matrix.tolist() == confusion(SHOWN, TRUTH)


def test_each_class_has_a_line_and_a_row_of_the_matrix(tmp_path):
    write_part(tmp_path / 'scenes/a.tif')
    figures, matrix = score(tmp_path, dict(classwise=True))
    lines = [line.split() for line in log_text(tmp_path / 'run').splitlines()]
    iou, recall = figures['IoU.forest'], figures['Acc.forest']
    assert ['forest', f'{iou:.2f}', f'{recall:.2f}', f'{(TRUTH == 1).sum():,}'] in lines
    assert ['forest', *(f'{count:,}' for count in matrix[1])] in lines


@pytest.mark.parametrize('nan_to_num', [None, 0])
def test_a_class_that_is_nowhere_counts_as_in_mmseg(tmp_path, nan_to_num):
    write_classes(tmp_path / 'cover.tif', TRUTH % 2)
    write_scene(tmp_path / 'scenes/a.tif', pixels=imagery_of(SHOWN % 2))
    figures, _ = score(tmp_path, dict(nan_to_num=nan_to_num))
    assert figures == mmsegs(SHOWN % 2, TRUTH % 2, nan_to_num=nan_to_num)
    assert "no pixel of ['town']" in log_text(tmp_path / 'run')


@pytest.mark.parametrize(('shift', 'mosaic'), [(0, True), (0, False), (0.45, True)])
def test_ground_that_two_scenes_show_counts_once(tmp_path, shift, mosaic):
    write_part(tmp_path / 'scenes/a.tif', right=120)
    write_part(tmp_path / 'scenes/b.tif', left=90, shift=shift)
    assert score(tmp_path, mosaic=mosaic)[1].tolist() == confusion(SHOWN, TRUTH)


@pytest.mark.parametrize('collar', 'ab')
def test_a_collar_leaves_its_ground_to_the_next_scene(tmp_path, collar):
    for name, left, right, blank in (('a', 0, 120, np.s_[-20:]), ('b', 90, 200, np.s_[:20])):
        pixels = imagery_of(SHOWN)[:, left:right]
        pixels[:, blank] *= name != collar
        place = TRANSFORM * Affine.translation(left, 0)
        write_scene(tmp_path / f'scenes/{name}.tif', pixels=pixels, transform=place, nodata=0)
    assert score(tmp_path, mosaic=False)[1].tolist() == confusion(SHOWN, TRUTH)


def test_each_date_of_the_ground_counts(tmp_path):
    for name in ('2020', '2022'):
        write_part(tmp_path / f'scenes/{name}.tif')
    assert (score(tmp_path)[1] / 2).tolist() == confusion(SHOWN, TRUTH)


def test_only_the_aoi_is_scored(tmp_path):
    write_part(tmp_path / 'scenes/a.tif')
    write_labels(tmp_path / 'aoi.json', [box(10, 20, 111, 97)])
    inside = np.s_[20:97, 10:111]
    assert score(tmp_path, aoi='aoi.json')[1].tolist() == confusion(SHOWN[inside], TRUTH[inside])


def scored_on_a_rank(rank, root):
    return score(root)[0]


def test_two_ranks_give_the_same_figures(tmp_path):
    write_part(tmp_path / 'scenes/a.tif', right=150)  # An odd number of tiles.
    expected = mmsegs(SHOWN[:, :150], TRUTH[:, :150])
    assert run_ranks(scored_on_a_rank, 2, tmp_path) == [expected] * 2


def scored_on_its_own_copy(rank, root):
    return score(root, scenes=f'copy{rank}')[0]


def test_machines_whose_copies_differ_get_no_score(tmp_path):
    write_part(tmp_path / 'copy0/a.tif')
    write_part(tmp_path / 'copy1/a.tif', compress='lzw')
    with pytest.raises(AssertionError, match='ranks have seen different files'):
        run_ranks(scored_on_its_own_copy, 2, tmp_path)


def test_what_cannot_be_scored_is_refused(tmp_path):
    write_part(tmp_path / 'scenes/a.tif')
    with pytest.raises(ValueError, match='with an ann_file'):
        score(tmp_path, ann_file=None)
    with pytest.raises(ValueError, match="iou_metrics='IoU' must be some of"):
        mmext.SceneIoUMetric('IoU')
