import shutil
from itertools import combinations, product

import numpy as np
import pytest
import torch
from mmdet.evaluation import CocoMetric
from mmengine.dataset import DefaultSampler
from mmengine.evaluator import Evaluator
from mmengine.structures import InstanceData
from shapely import Point, box

import mmext
from mmext.geo.stitching.merge import Detections, merge_tiles
from tests.support.ranks import run_ranks
from tests.support.scenes import PIPELINE, tiles, write_coco, write_labels, write_scene


def write_scenes(root, largest=28, count=300, side=500):
    rng = np.random.default_rng(0)
    for name in 'abc':
        write_scene(root / f'{name}.tif', side, side, count=1)
        places, sizes = rng.uniform(-10, side, (count, 2)), rng.uniform(4, largest, (count, 2))
        shapes = [box(*p, *(p + s)) for p, s in zip(places, sizes, strict=True)]
        shapes[::2] = [
            Point(p).buffer(s[0] / 2) for p, s in zip(places[::2], sizes[::2], strict=True)
        ]
        write_labels(root / f'{name}.json', shapes, rng.choice(['a', 'b'], count).tolist())


def score(root, metrics, noise=0.0, **tiling):
    """Feeds each tile's own labels, slivers too, as its detections."""
    options = dict(ann_file='{stem}.json', label_field='kind', test_mode=True, pipeline=PIPELINE)
    dataset = tiles(root, classes=('a', 'b'), **options, **tiling)
    evaluator = Evaluator(metrics)
    evaluator.dataset_meta = dataset.metainfo
    for index in DefaultSampler(dataset, shuffle=False, seed=0):
        sample, rng = dataset[index]['data_samples'], np.random.default_rng(index)
        instances = sample.instances * (2 if noise and 'overlap' not in tiling else 1)
        boxes = np.reshape([i['bbox'] for i in instances], (-1, 4))
        boxes += rng.normal(0, noise, boxes.shape) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        sample.pred_instances = InstanceData(
            bboxes=torch.tensor(boxes, dtype=torch.float32),
            labels=torch.tensor([i['bbox_label'] for i in instances], dtype=torch.long),
            scores=torch.tensor(rng.random(len(boxes)).round(2), dtype=torch.float32),
        )
        evaluator.process([sample])
    return evaluator.evaluate(len(dataset))


@pytest.mark.parametrize('overlap', [30, 64, 100])
def test_clipped_ground_truth_scores_as_perfect(tmp_path, overlap):
    write_scenes(tmp_path)
    scores = score(tmp_path, mmext.SceneCocoMetric(), overlap=overlap)
    assert scores['coco/bbox_mAP_50'] >= 0.99 and scores['coco/bbox_mAP'] >= 0.99


@pytest.mark.parametrize('overlap', [0, 16])
def test_objects_larger_than_the_overlap_are_joined(tmp_path, overlap):
    write_scenes(tmp_path, largest=200, count=8)
    assert score(tmp_path, mmext.SceneCocoMetric(), overlap=overlap)['coco/bbox_mAP'] >= 0.99


@pytest.mark.parametrize('cap', [100, 1000])
def test_one_tile_a_scene_equals_coco_metric(tmp_path, cap):
    write_scenes(tmp_path, largest=130, count=130)
    ours = mmext.SceneCocoMetric(cap, classwise=True, prefix='ours')
    stock = CocoMetric(proposal_nums=(100, 100, cap), classwise=True)
    scores = score(tmp_path, [ours, stock], noise=0.08, tile_size=500)
    keys = [key[5:] for key in scores if key.startswith('coco/')]
    if cap != 100:  # pycocotools gives this one at 100 whatever the cap.
        keys.remove('bbox_mAP')
    assert len(keys) >= 7 and all(0.05 < scores[f'coco/{key}'] < 0.95 for key in keys)
    assert {k: scores[f'ours/{k}'] for k in keys} == {k: scores[f'coco/{k}'] for k in keys}


def noisy_score(rank, root):
    return score(root, mmext.SceneCocoMetric(), noise=0.05, overlap=40)


def test_any_number_of_ranks_gives_the_same_figure(tmp_path):
    write_scenes(tmp_path, side=400, count=100)
    alone = noisy_score(0, tmp_path)
    assert alone['coco/bbox_mAP'] < 0.9 < alone['coco/bbox_mAP_50']
    assert run_ranks(noisy_score, 4, tmp_path) == [alone] * 4


def perfect_score(samples, metric=None, missed=()):
    evaluator = Evaluator(metric or mmext.SceneCocoMetric())
    evaluator.dataset_meta = dict(classes=('tree',))
    for sample in samples:
        boxes = [i['bbox'] for i in sample.instances if i['bbox'] not in missed]
        sample.pred_instances = InstanceData(
            bboxes=torch.tensor(boxes).reshape(-1, 4).float(),
            labels=torch.zeros(len(boxes), dtype=torch.long),
            scores=torch.ones(len(boxes)),
        )
        evaluator.process([sample])
    return evaluator.evaluate(len(samples))


def samples_of(root, scenes='*.tif', **options):
    options = dict(ann_file='a.json', test_mode=True, pipeline=PIPELINE, overlap=40) | options
    return [packed['data_samples'] for packed in tiles(root, scenes, **options)]


def test_each_machine_may_have_its_own_copy(tmp_path):
    write_scenes(tmp_path / 'one', count=40)
    shutil.copytree(tmp_path / 'one', tmp_path / 'other/two')
    first, second = (
        samples_of(tmp_path / 'one'),
        samples_of('', tmp_path / 'other/two', ann_file=tmp_path / 'other/two/a.json'),
    )
    assert [sample.img_id for sample in first] == [sample.img_id for sample in second]
    assert perfect_score(first[::2] + second[1::2])['coco/bbox_mAP'] == 1

    write_scene(tmp_path / 'other/two/b.tif', 500, 500, count=1, seed=1)
    with pytest.raises(ValueError, match=r'different files or labels for the scene b\.tif'):
        perfect_score(first[::2] + samples_of(tmp_path / 'other/two')[1::2])


def test_tiles_of_a_concat_have_ids_of_their_own(tmp_path):
    for seed, year in enumerate(('2019', '2023')):
        write_scene(tmp_path / year / 'a.tif', seed=seed)
        write_labels(tmp_path / year / 'a.json', [box(10, 10, 30, 30)])
    write_labels(tmp_path / '2019/b.json', [box(50, 50, 70, 70)])
    samples = [
        *samples_of(tmp_path / '2019', ['a.tif', './a.tif']),
        *samples_of(tmp_path / '2023'),
        *samples_of(tmp_path / '2019', tile_size=100),
        *samples_of(tmp_path / '2019', ann_file='b.json'),
    ]
    assert len({sample.img_id for sample in samples}) == len(samples) == 3 * 6 + 15
    assert perfect_score(samples)['coco/bbox_mAP'] == 1


def test_scenes_that_look_alike_are_scored_apart(tmp_path):
    # They differ only where the sample of their bytes does not look.
    for year in (19, 23):
        pixels = np.zeros((200, 300, 1), np.uint8)
        pixels[10:30, 10:30] = year
        write_scene(tmp_path / f'{year}/a.tif', pixels=pixels)
    write_labels(tmp_path / 'a.json', [box(10, 10, 30, 30)])
    found, missed = (samples_of(tmp_path, f'{year}/a.tif') for year in (19, 23))
    for sample in missed:
        sample.set_metainfo(dict(instances=[]))
    for samples in (found + missed, missed + found):
        assert perfect_score(samples)['coco/bbox_mAP'] == 0.505


def test_sizes_go_by_the_area_that_a_coco_file_states(tmp_path):
    write_scene(tmp_path / 'a.tif', 128, 128)
    thin, full = dict(bbox=[0, 0, 50, 50], area=300), dict(bbox=[60, 60, 50, 50], area=2500)
    image = dict(file_name='a.tif', width=128, height=128)
    write_coco(tmp_path / 'a.json', [image], [dict(one, iscrowd=0) for one in (thin, full)])
    (sample,) = samples_of(tmp_path)
    sample.set_metainfo(dict(img_id=1))
    metrics = [mmext.SceneCocoMetric(prefix='ours'), CocoMetric(str(tmp_path / 'a.json'))]
    scores = perfect_score([sample], metrics, missed=[[0, 0, 50, 50]])
    for prefix in ('ours', 'coco'):
        assert [scores[f'{prefix}/bbox_mAP_{size}'] for size in 'sml'] == [0, 1, -1]


def found(*rows):
    table = np.reshape(rows, (-1, 6))
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(int))


def test_merging_by_hand():
    left = found((85, 10, 100, 30, 0.9, 0), (70, 50, 80, 60, 0.5, 0), (71, 50, 81, 60, 0.4, 0))
    right = found((25, 11, 50, 30, 0.6, 0), (10, 50, 20, 60, 0.7, 1))
    merged, members, _ = merge_tiles(
        [((0, 0, 100, 100), left), ((60, 0, 100, 100), right)], (160, 100)
    )
    # The whole view wins over the cut one. Other classes, and a tile's own boxes, stay apart.
    assert members == [[3], [1], [2], [4]]
    assert merged.boxes[0].tolist() == [85, 11, 110, 30] and merged.scores[0] == 0.6


def test_no_detection_at_all():
    merged, members, _ = merge_tiles([((0, 0, 9, 9), found())], (9, 9))
    assert merged.boxes.shape == (0, 4) and members == []


def merged_plainly(tiles_seen, size):
    """The rule of docs/rasters.md, by comparing every pair. Gives each object's parts."""
    rows = []
    for number, ((col, row, width, height), seen) in enumerate(tiles_seen):
        frame = np.array([col, row, col + width, row + height])
        for own, score, label in zip(
            seen.boxes + [col, row] * 2, seen.scores, seen.labels, strict=True
        ):
            is_cut = ((frame != (0, 0, *size)) & ((own - frame) * (1, 1, -1, -1) <= 3)).any()
            rows.append((number, box(*frame), box(*own), is_cut, score, label))
    links = []
    for (i, a), (j, b) in combinations(enumerate(rows), 2):
        if a[0] != b[0] and a[5] == b[5] and a[2].intersects(b[2]):
            ours, theirs = (one[2] & a[1] & b[1] for one in (a, b))
            iou = (ours & theirs).area / max((ours | theirs).area, 1e-9)
            cover = max(one[3] * (a[2] & b[2]).area / one[2].area for one in (a, b))
            if iou >= 0.5 or cover >= 0.7:
                links.append((-round(1 + iou if iou >= 0.5 else cover, 9), i, j))
    groups = [{i} for i in range(len(rows))]
    for _, i, j in sorted(links):
        joined = groups[i] | groups[j]
        if len({rows[k][0] for k in joined}) == len(joined):
            for k in joined:
                groups[k] = joined
    parts = set()
    for group in groups:
        whole = [k for k in group if not rows[k][3]]
        parts.add(frozenset([max(whole, key=lambda k: rows[k][4])] if whole else group))
    return parts


@pytest.mark.parametrize('seed', range(6))
def test_merging_in_rounds_equals_comparing_every_pair(seed, monkeypatch):
    monkeypatch.setattr('mmext.geo.targets.boxes._CANDIDATES_AT_A_TIME', 50)
    rng, step, seen = np.random.default_rng(seed), (40, 70, 90)[seed % 3], []
    centres, sides = rng.uniform(0, 2 * step + 100, (60, 2)), rng.uniform(4, 60, (60, 2))
    for col, row in product(range(0, 3 * step, step), repeat=2):
        boxes = np.hstack([centres - sides / 2, centres + sides / 2]) - [col, row] * 2
        boxes = np.clip(
            boxes + rng.normal(0, 2, boxes.shape), *((-9, 109) if seed > 2 else (0, 100))
        )
        shown = np.flatnonzero(
            (boxes[:, 2:] > boxes[:, :2] + 1).all(axis=1) & (rng.random(60) < 0.8)
        )
        seen.append(
            ((col, row, 100, 100), Detections(boxes[shown], rng.random(len(shown)), shown % 2))
        )
    size = (2 * step + 100,) * 2
    assert set(map(frozenset, merge_tiles(seen, size)[1])) == merged_plainly(seen, size)
