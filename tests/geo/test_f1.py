"""Precision, recall and F1, the threshold that they leave in a checkpoint, and crowded tiles."""

from itertools import product

import numpy as np
import pyogrio
import pytest
import shapely
import torch
from mmdet.evaluation import CocoMetric
from mmdet.structures.mask import PolygonMasks, encode_mask_results
from mmengine.config import Config
from mmengine.dataset import DefaultSampler
from mmengine.evaluator import Evaluator
from mmengine.structures import InstanceData
from rasterio.transform import from_origin
from scipy.optimize import linear_sum_assignment
from shapely import Point, box

import mmext
from mmext.cli import main
from mmext.evaluation.threshold import Threshold
from tests.support.families import family_job
from tests.support.ranks import run_ranks
from tests.support.runs import build, log_text
from tests.support.scenes import PIPELINE, TRANSFORM, mosaic, tiles, write_labels, write_scene
from tests.support.tile_runs import tile_config


def score(root, metrics, detections, side=10, classes=('tree',), **options):
    """``detections`` are rows of x, y, score and class. Each tile sees its part of each box."""
    options = dict(ann_file='a.json', point_size=side, test_mode=True, pipeline=PIPELINE) | options
    dataset, rows = tiles(root, classes=classes, **options), np.reshape(detections, (-1, 4))
    evaluator = Evaluator(metrics)
    evaluator.dataset_meta = dataset.metainfo
    for index in DefaultSampler(dataset, shuffle=False, seed=0):
        sample = dataset[index]['data_samples']
        col, row, width, height = sample.window
        boxes = np.tile(rows[:, :2] - (col, row), 2) + np.array([-1, -1, 1, 1]) * side / 2
        boxes = boxes.clip(0, (width, height) * 2)
        seen = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        sample.pred_instances = InstanceData(
            bboxes=torch.tensor(boxes[seen]).float(),
            scores=torch.tensor(rows[seen, 2]).float(),
            labels=torch.tensor(rows[seen, 3]).long(),
        )
        evaluator.process([sample])
    return {key.partition('/')[2]: value for key, value in evaluator.evaluate(len(dataset)).items()}


def counts(figures):
    return figures['hits'], figures['false_alarms'], figures['misses']


def test_counts_threshold_and_a_line_for_each_class(tmp_path, log):
    write_scene(tmp_path / 'a.tif', 200, 100)
    labels = [Point(20, 20), Point(60, 20), Point(100, 50), Point(150, 80)]
    write_labels(tmp_path / 'a.json', labels, ['oak', 'oak', 'pine', 'pine'])
    found = [
        (20, 21, 0.9, 0),
        (21, 20, 0.8, 0),
        (60, 20, 0.7, 1),
        (101, 50, 0.246, 1),
        (9, 80, 0.1, 0),
    ]
    options = dict(classes=('oak', 'pine'), label_field='kind', overlap=60)
    best = score(tmp_path, mmext.SceneF1Metric(), found, **options)
    assert best == dict(
        precision=0.5, recall=0.5, f1=0.5, score_thr=0.18, hits=2, false_alarms=2, misses=2
    )
    assert ['oak', '0.500', '0.500', '0.500', '1', '1', '1'] in map(str.split, log().splitlines())
    given = score(tmp_path, mmext.SceneF1Metric(score_thr=0.7), found, **options)
    assert counts(given) == (1, 2, 3) and given['score_thr'] == 0.7
    assert counts(score(tmp_path, mmext.SceneF1Metric(0.9, score_thr=0), found, **options)) == (
        0,
        5,
        4,
    )
    nothing = score(tmp_path, mmext.SceneF1Metric(), [], **options)
    assert counts(nothing) == (0, 0, 4) and (nothing['f1'], nothing['score_thr']) == (0, 0.3)


@pytest.mark.parametrize(
    ('hit', 'false_alarm', 'threshold'),
    [(0.9, 0.1, 0.51), (0.9, None, 0.48), (0.06, None, 0.06), (0.4567, 0.4512, 0.456)],
)
def test_the_threshold_leaves_room_on_both_sides(tmp_path, hit, false_alarm, threshold):
    write_scene(tmp_path / 'a.tif', 100, 100)
    write_labels(tmp_path / 'a.json', [Point(20, 20)])
    found = [(20, 20, hit, 0), *([(60, 60, false_alarm, 0)] if false_alarm else [])]
    figures = score(tmp_path, mmext.SceneF1Metric(), found)
    assert counts(figures) == (1, 0, 0) and figures['score_thr'] == threshold


def random_trees(root, seed):
    rng = np.random.default_rng(seed)
    write_scene(root / 'a.tif', 200, 200)
    true = rng.uniform(6, 194, (150, 2))
    write_labels(root / 'a.json', shapely.points(true))
    return true, np.column_stack(
        [rng.uniform(6, 194, (200, 2)), rng.random(200).round(2), [0] * 200]
    )


@pytest.mark.parametrize('seed', range(3))
def test_pairs_are_as_many_as_an_optimal_assignment_gives(tmp_path, seed):
    true, found = random_trees(tmp_path, seed)

    def f1(threshold):
        kept = found[found[:, 2] >= threshold - 1e-6, :2]
        too_far = np.linalg.norm(kept[:, None] - true, axis=2) * 0.5 > 6
        return 2 * (~too_far[linear_sum_assignment(too_far)]).sum() / (len(kept) + len(true))

    figures = score(tmp_path, mmext.SceneF1Metric(max_distance=6), found, tile_size=200)
    assert figures['f1'] == max(map(f1, found[:, 2])) == f1(figures['score_thr'])
    given = mmext.SceneF1Metric(max_distance=6, score_thr=0.5)
    assert score(tmp_path, given, found, tile_size=200)['f1'] == f1(0.5)


def scored_on_rank(rank, root, found):
    return score(root, mmext.SceneF1Metric(max_distance=6), found, tile_size=90, overlap=20)


def test_ranks_do_not_change_the_score(tmp_path):
    _, found = random_trees(tmp_path, 0)
    alone = scored_on_rank(0, tmp_path, found)
    assert alone['hits'] > 50 and run_ranks(scored_on_rank, 2, tmp_path, found) == [alone] * 2


@pytest.mark.parametrize(
    ('crs', 'origin', 'pixel', 'metres'),
    [
        ('EPSG:2229', (6_480_000, 1_840_000), 2, 0.6096),  # In feet.
        ('EPSG:3857', (1_000_000, 8_399_738), 1, 0.5),  # At 60 degrees north.
        ('EPSG:4326', (10, 60), 1e-5, 0.558),
    ],
)
def test_distance_is_in_metres_on_the_ground(tmp_path, crs, origin, pixel, metres):
    place = dict(crs=crs, transform=from_origin(*origin, pixel, pixel))
    write_scene(tmp_path / 'a.tif', 100, 100, **place)
    write_labels(tmp_path / 'a.json', [Point(1, 50)], **place)  # The scene's edge cuts its box.
    for share, hits in ((0.98, 0), (1.02, 1)):
        metric = mmext.SceneF1Metric(max_distance=20 * metres * share)
        assert score(tmp_path, metric, [(21, 50, 0.9, 0)])['hits'] == hits


def test_metres_need_a_crs(tmp_path):
    place = dict(crs=None, transform=TRANSFORM)
    write_scene(tmp_path / 'a.tif', **place)
    (tmp_path / 'a.csv').write_text('x,y\n9,9\n')
    with pytest.raises(ValueError, match=r'in metres, but .*a\.tif has no CRS'):
        score(tmp_path, mmext.SceneF1Metric(max_distance=6), [], ann_file='a.csv')


def test_only_the_datasets_own_ground_is_scored(tmp_path):
    write_scene(tmp_path / 'a.tif', 512, 512)
    grid = [(x, y) for x in range(14, 512, 22) for y in range(14, 512, 22)]
    surveyed = [(x, y) for x, y in grid if x < 400]
    write_labels(tmp_path / 'a.json', shapely.points(surveyed))
    write_labels(tmp_path / 'aoi.json', [box(0, 0, 400, 512)])
    found, hits = [(x, y, 0.9, 0) for x, y in grid], []
    for split in (None, dict(part='train', val=0.3), dict(part='val', val=0.3)):
        metrics = [mmext.SceneF1Metric(), mmext.SceneCocoMetric()]
        figures = score(tmp_path, metrics, found, aoi='aoi.json', split=split, overlap=32)
        assert figures['f1'] == figures['bbox_mAP_50'] == 1
        hits.append(figures['hits'])
    assert hits[0] == len(surveyed) == hits[1] + hits[2]


def mask_scores(root, metrics, spoil, change=None, **tiling):
    """Feeds each tile's own outlines as its detections, moved by up to ``spoil`` pixels."""
    dataset = tiles(root, ann_file='a.json', test_mode=True, pipeline=PIPELINE, **tiling)
    evaluator, rng = Evaluator(metrics), np.random.default_rng(0)
    evaluator.dataset_meta = dataset.metainfo
    for index in range(len(dataset)):
        sample = dataset[index]['data_samples']
        rings = [list(map(np.array, one['mask'])) for one in sample.instances]
        masks = PolygonMasks(rings, *sample.ori_shape).to_ndarray().reshape(-1, *sample.ori_shape)
        masks = [np.roll(mask, rng.integers(0, spoil + 1, 2), (0, 1)) for mask in masks]
        sample.pred_instances = InstanceData(
            bboxes=torch.tensor([one['bbox'] for one in sample.instances]).reshape(-1, 4),
            scores=torch.tensor(rng.random(len(masks))).float(),
            labels=torch.zeros(len(masks), dtype=torch.long),
            masks=torch.tensor(np.reshape(masks, (-1, *sample.ori_shape))).bool(),
        )
        sample = sample.to_dict()
        if change:
            sample['pred_instances'] |= change(sample['pred_instances'])
        evaluator.process([sample])
    return evaluator.evaluate(len(dataset))


def test_masks_score_as_in_coco_metric_and_are_joined_across_tiles(tmp_path):
    write_scene(tmp_path / 'a.tif', 300, 300)
    centres = [(x, y) for x in range(30, 300, 58) for y in range(30, 300, 58)]
    discs = [Point(centre).buffer(8 + n * 0.7) for n, centre in enumerate(centres)]
    write_labels(tmp_path / 'a.json', [disc - disc.centroid.buffer(3) for disc in discs])
    metrics = [mmext.SceneCocoMetric(prefix='ours'), CocoMetric(metric=['bbox', 'segm'])]
    figures = mask_scores(tmp_path, metrics, 5, tile_size=300)
    assert 0.1 < figures['coco/segm_mAP'] < 0.7
    for key in (key for key in figures if key.startswith('coco/')):
        assert figures[key.replace('coco', 'ours')] == figures[key], key
    assert mask_scores(tmp_path, mmext.SceneCocoMetric(), 0, overlap=16)['coco/segm_mAP'] > 0.99
    for change in (
        lambda found: dict(bboxes=0 * found['bboxes']),  # As SOLO gives them.
        lambda found: dict(
            masks=encode_mask_results(found['masks'].numpy())
        ),  # As --out keeps them.
    ):
        figures = mask_scores(tmp_path, mmext.SceneCocoMetric(), 0, change, overlap=64)
        assert figures['coco/segm_mAP'] > 0.99 and figures['coco/bbox_mAP_50'] == 1
    assert 'coco/segm_mAP' not in mask_scores(tmp_path, mmext.SceneCocoMetric(metric='bbox'), 0)
    with pytest.raises(ValueError, match='the model gives no masks'):
        score(tmp_path, mmext.SceneCocoMetric(metric='segm'), [])


@pytest.fixture(scope='module')
def trained(tmp_path_factory):
    """A detector that has learned to find 36 bright squares, 9 in each tile."""
    root = tmp_path_factory.mktemp('squares')
    pixels = np.zeros((128, 128, 3), np.uint8)
    corners = list(product((6, 26, 46, 70, 90, 110), repeat=2))
    for x, y in corners:
        pixels[y : y + 12, x : x + 12] = 200
    write_scene(root / 'a.tif', pixels=pixels)
    write_labels(root / 'a.json', [box(x, y, x + 12, y + 12) for x, y in corners])
    config = tile_config(
        root,
        dict(ann_file='a.json'),
        dict(type='SceneF1Metric'),
        train_cfg=dict(by_epoch=True, max_epochs=20, val_interval=10),
        optim_wrapper=dict(optimizer=dict(type='AdamW', lr=3e-3)),
        default_hooks=dict(
            checkpoint=dict(type='CheckpointHook', interval=5, save_best='f1/f1', rule='greater')
        ),
        randomness=dict(seed=0),
    )
    runner = build(root, config)
    runner.train()
    return root, config, runner.message_hub.get_scalar('val/f1/score_thr').data[0].tolist()


def threshold_in(path):
    return Threshold.of(torch.load(path, weights_only=False))


def test_each_checkpoint_keeps_the_threshold_of_its_own_weights(trained):
    root, _, (first, last) = trained
    kept = [threshold_in(root / f'epoch_{epoch}.pth') for epoch in (5, 10, 15, 20)]
    assert first != last and kept[0] is None and kept[1] == kept[2]
    assert [own[:2] for own in kept[2:]] == [(first, 20), (last, 40)] and kept[3].f1 > 0.9
    (best,) = root.glob('best_*.pth')
    assert threshold_in(best) == threshold_in(root / best.name.partition('f1_f1_')[2])
    assert 'more objects than' not in log_text(root) and 'next to nothing' not in log_text(root)


def with_threshold(trained, path, value):
    stored = torch.load(trained[0] / 'epoch_20.pth', weights_only=False)
    stored['meta'].pop('mmext_score_thr')
    if value is not None:
        Threshold(value, 40).put_into(stored)
    torch.save(stored, path)
    return str(path)


def test_a_test_takes_the_checkpoints_threshold(trained, tmp_path):
    for name, value in (('kept', 0.99), ('none', None)):
        config = dict(trained[1], load_from=with_threshold(trained, tmp_path / 'w.pth', value))
        figures = build(tmp_path / name, config).test()
        assert figures['f1/score_thr'] == (value or 0.3)
        assert figures['f1/recall'] == (0 if value else 1)
        assert ('has no score threshold' in log_text(tmp_path / name)) == (value is None)


def test_predict_takes_the_checkpoints_threshold_and_keeps_to_the_aoi(trained, tmp_path):
    root, config, _ = trained
    write_labels(tmp_path / 'left.json', [box(0, 0, 47, 128)])
    write_labels(tmp_path / 'top.json', [box(0, 0, 128, 17)])
    write_labels(tmp_path / 'far.json', [box(500, 0, 600, 17)])

    def count(checkpoint, *flags, aoi=None):
        own = Config(config)
        own.test_dataloader.dataset.update(aoi=aoi and str(tmp_path / aoi))
        own.dump(tmp_path / 'c.py')
        words = [
            'predict',
            tmp_path / 'c.py',
            checkpoint,
            root / 'a.tif',
            '-o',
            tmp_path / 'o.gpkg',
        ]
        status = main(list(map(str, [*words, *flags])))
        return None if status else pyogrio.read_info(tmp_path / 'o.gpkg')['features']

    strict, last = with_threshold(trained, tmp_path / 'w.pth', 0.99), root / 'epoch_20.pth'
    assert count(last) == 36 and count(strict) == 0 and count(strict, '--score-thr', 0.3) > 0
    assert count(last, aoi='left.json') == 12
    assert count(last, '--aoi', tmp_path / 'top.json', aoi='left.json') == 6
    assert count(last, aoi='far.json') is None and count(last, '--everywhere', aoi='far.json') == 36


@pytest.mark.parametrize(
    ('name', 'value'), [('max_per_img', 2), ('nms_pre', 4), ('score_thr', 0.999)]
)
def test_the_models_test_cfg_cuts_nothing_short(trained, tmp_path, name, value):
    root, config, _ = trained
    config = Config(dict(config, load_from=str(root / 'epoch_20.pth')))
    config.model.test_cfg[name], config.default_hooks.checkpoint = value, None
    assert mmext.predict_scenes(config, config.load_from, root / 'a.tif', tmp_path / 'a.gpkg') == 36
    runner = build(tmp_path, config.to_dict())
    assert runner.test()['f1/hits'] == runner.val()['f1/hits'] == 36
    assert runner.model.test_cfg[name] == value and 'test_step' not in vars(runner.model)


def test_test_time_augmentation_keeps_every_object(trained, tmp_path):
    root, config, _ = trained
    pixels = np.tile(mosaic(tiles(root)), (2, 2, 1))
    write_scene(tmp_path / 'a.tif', pixels=pixels)
    sides = [start + side for start in (0, 128) for side in (6, 26, 46, 70, 90, 110)]
    write_labels(tmp_path / 'a.json', [box(x, y, x + 12, y + 12) for x in sides for y in sides])
    config = Config(dict(config, work_dir=str(tmp_path)))
    config.test_dataloader.dataset.update(data_root=str(tmp_path), tile_size=256)
    config.test_evaluator = dict(type='SceneF1Metric', score_thr=0.5)
    config.dump(tmp_path / 'c.py')
    assert main(['test', str(tmp_path / 'c.py'), str(root / 'epoch_20.pth'), '--tta']) == 0
    assert 'f1/hits: 144' in log_text(tmp_path)


def test_too_few_queries_are_named_and_give_no_map(tmp_path):
    write_scene(tmp_path / 'a.tif', 64, 64)
    write_labels(tmp_path / 'a.json', [box(x, x, x + 3, x + 3) for x in range(0, 60, 5)])
    model = family_job('detr', 1)['model']
    model['bbox_head']['num_classes'], model['test_cfg']['max_per_img'] = 1, 10
    config = tile_config(tmp_path, dict(ann_file='a.json'), model=model)
    (runner := build(tmp_path, config)).test()
    assert 'a.tif has more objects than the 10 that the model can give' in log_text(tmp_path)

    runner.model.bbox_head.fc_cls.weight.data.zero_()
    runner.model.bbox_head.fc_cls.bias.data.copy_(torch.tensor([1.0, 0.0]))  # Every query has 0.73.
    torch.save(dict(state_dict=runner.model.state_dict()), tmp_path / 'a.pth')
    arguments = Config(config), str(tmp_path / 'a.pth'), tmp_path / 'a.tif', tmp_path / 'map.csv'
    with pytest.raises(ValueError, match='more objects than the 10 that the model can give'):
        mmext.predict_scenes(*arguments)
    assert not (tmp_path / 'map.csv').exists()
    assert mmext.predict_scenes(*arguments, score_thr=0.8) == 0


def test_a_model_that_has_learned_nothing_is_called_so(trained, tmp_path, log):
    root, config, _ = trained
    rate = dict(optimizer=dict(type='SGD', lr=0))
    epochs = dict(by_epoch=True, max_epochs=1)
    build(tmp_path, dict(config, optim_wrapper=rate, train_cfg=epochs)).train()
    assert 'learned next to nothing that holds on these scenes: F1 is 0.0' in log_text(tmp_path)
    mmext.predict_scenes(
        Config(config), tmp_path / 'epoch_1.pth', root / 'a.tif', tmp_path / 'a.fgb'
    )
    assert 'its F1 in validation was 0.0' in log_text(tmp_path) + log()
