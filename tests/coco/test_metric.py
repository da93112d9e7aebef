"""FastCocoMetric against mmdet's CocoMetric."""

import copy
import json

import numpy as np
import pytest
import torch
from mmdet.evaluation import CocoMetric
from mmdet.structures.mask import encode_mask_results

import mmext
from mmext.evaluation.coco.mask_encoding import encode_masks
from tests.support.mask_rcnn import mask_rcnn_config
from tests.support.ranks import python, run_ranks
from tests.support.runs import build
from tests.support.scored import class_names, coco_set, results

ALL = ['bbox', 'segm', 'proposal']


def small_set(seed=0):
    return coco_set(12, 4, size=(200, 150), seed=seed, crowds=0.15)


def score(kind, folder, content, samples, classes=None, with_file=True, **options):
    folder.mkdir(exist_ok=True)
    (folder / 'truth.json').write_text(json.dumps(content))
    metric = kind(ann_file=str(folder / 'truth.json') if with_file else None, **options)
    metric.dataset_meta = dict(classes=classes or class_names(content))
    metric.process({}, copy.deepcopy(samples))
    return metric.evaluate(len(samples))


def both(*args, **options):
    stock, fast = (score(kind, *args, **options) for kind in (CocoMetric, mmext.FastCocoMetric))
    assert list(fast) == list(stock)
    np.testing.assert_equal(fast, stock)
    return fast


@pytest.mark.parametrize('with_file', [True, False])
@pytest.mark.parametrize('seed', range(4))
def test_equal_figures_with_crowds_and_tied_scores(tmp_path, seed, with_file):
    content = small_set(seed)
    content['images'].reverse()
    samples = list(results(content, 20, masks=True, seed=seed, decimals=1 + seed % 2))
    figures = both(tmp_path, content, samples, with_file=with_file, metric=ALL, classwise=True)
    assert 0.1 < figures['coco/bbox_mAP'] < 0.9 and 0.1 < figures['coco/segm_mAP'] < 0.9


@pytest.mark.parametrize(
    'options',
    [
        dict(proposal_nums=(100, 1, 3)),
        dict(proposal_nums=(2, 5, 10)),
        dict(proposal_nums=(1, 2, 4, 100), classwise=True),
        dict(iou_thrs=np.array([0.3, 0.5])),
        dict(metric_items=['mAP_75', 'AR@300', 'AR_s@1000'], prefix='val', sort_categories=True),
        dict(metric_items=[]),
    ],
)
def test_equal_figures_under_each_option(tmp_path, options):
    content = small_set()
    both(tmp_path, content, list(results(content, 20, masks=True)), metric=ALL, **options)


def test_equal_figures_on_odd_input(tmp_path):
    content = small_set()
    for image in content['images']:
        image['id'] = f'image {image["id"]}'
    for annotation in content['annotations']:
        annotation.update(image_id=f'image {annotation["image_id"]}', ignore=1)
    content['categories'].append(dict(id=99, name='absent'))
    samples = list(results(content, 20, masks=True))[:-2]  # Two images were never seen.
    for sample in samples:
        found = sample['pred_instances']
        found['mask_scores'] = found['scores'].flip(0)
        found['bboxes'] = found['bboxes'].roll(1, 0)  # A mask need not lie in its box.
        found['bboxes'][:3] = torch.tensor([[5, 5, 5, 5], [9, 9, 2, 2], [-50, -50, 900, 900]])
        found['masks'][-1] = False
        found['scores'][3:5] = torch.nan
    samples[0]['pred_instances'] = {k: v[:0] for k, v in samples[0]['pred_instances'].items()}
    found = samples[1]['pred_instances']
    found['masks'] = encode_mask_results(found['masks'].numpy())
    figures = both(tmp_path, content, samples, metric=ALL, classwise=True)
    assert np.isnan(figures['coco/absent_precision']) and figures['coco/segm_mAP'] > 0


def test_proposal_fast(tmp_path):
    content, options = small_set(), dict(metric='proposal_fast', proposal_nums=(2, 5, 100))
    samples = list(results(content, 20))
    # CocoMetric fails unless all images have as many objects, so it is asked about each alone.
    expected, counts = [], []
    for image, sample in zip(content['images'], samples, strict=True):
        if count := sum(not instance['ignore_flag'] for instance in sample['instances']):
            alone = content | dict(images=[image])
            expected.append(list(score(CocoMetric, tmp_path, alone, [sample], **options).values()))
            counts.append(count)
    figures = score(mmext.FastCocoMetric, tmp_path, content, samples[::-1], **options)
    assert list(figures) == ['coco/AR@2', 'coco/AR@5', 'coco/AR@100']
    assert list(figures.values()) == pytest.approx(np.average(expected, 0, counts))


def test_equal_figures_for_a_subset_of_the_classes(tmp_path):
    content = small_set()
    samples = list(results(content, 20))
    for sample in samples:
        sample['pred_instances']['labels'] %= 2
    both(tmp_path, content, samples, class_names(content)[:2], metric=['bbox', 'proposal'])


@pytest.mark.parametrize('with_file', [True, False])
def test_no_detections_or_no_objects(tmp_path, with_file):
    content = small_set()
    nothing = list(results(content, 0, masks=True))
    assert both(tmp_path, content, nothing, with_file=with_file, metric=ALL) == {}
    content['annotations'] = []
    figures = both(tmp_path, content, list(results(content, 5)), with_file=with_file)
    assert set(figures.values()) == {-1}


@pytest.mark.parametrize('format_only', [True, False])
def test_equal_files(tmp_path, format_only):
    content, written = small_set(), []
    samples = list(results(content, 9, masks=True))
    for kind in (CocoMetric, mmext.FastCocoMetric):
        folder = tmp_path / kind.__name__
        options = dict(outfile_prefix=str(folder / 'out'), format_only=format_only, metric='segm')
        figures = score(kind, folder, content, samples, with_file=False, **options)
        files = {path.name: json.loads(path.read_text()) for path in folder.glob('out.*')}
        files['out.gt.json'].pop('info')  # It has the time.
        written.append((files, figures))
    assert written[0] == written[1] and len(written[0][0]) == 3


def validate_twice(rank, folder):
    content, figures = small_set(), []
    for kind in (CocoMetric, mmext.FastCocoMetric):
        metric = kind(metric=['bbox', 'segm'])
        metric.dataset_meta = dict(classes=class_names(content))
        for seed in (0, 1):
            metric.process({}, list(results(content, 9, masks=True, seed=seed))[rank::2])
            figures.append(metric.evaluate(11))  # The last sample only pads the ranks.
    return figures


def test_two_ranks_and_two_validations(tmp_path):
    for figures in run_ranks(validate_twice, 2, tmp_path):
        assert figures[:2] == figures[2:] and figures[0] != figures[1]


def test_right_figures_and_a_warning_where_coco_metric_errs(tmp_path, log):
    content = small_set()
    samples = list(results(content, 20))
    right = both(tmp_path, content, samples, classwise=True)
    assert 'may differ' not in log()
    for annotation in content['annotations']:
        annotation.update(id=annotation['id'] // 2, category_id=100 - annotation['category_id'])
    for category in content['categories']:
        category['id'] = 100 - category['id']
    assert score(mmext.FastCocoMetric, tmp_path, content, samples, classwise=True) == right
    assert log().count('may differ') == 3
    listed = score(mmext.FastCocoMetric, tmp_path, content, samples, iou_thrs=[0.5])
    assert listed['coco/bbox_mAP'] == listed['coco/bbox_mAP_50'] == right['coco/bbox_mAP_50']


def test_mistakes_are_named(tmp_path):
    content = small_set()
    samples = list(results(content, 9))

    def fails(error, message, **options):
        with pytest.raises(error, match=message):
            score(mmext.FastCocoMetric, tmp_path, content, samples, **options)

    fails(KeyError, "metric='segm' needs masks", metric='segm')
    fails(KeyError, r"metric_items has \['AP'\]", metric_items=['AP'])
    fails(ValueError, r'proposal_nums=\[100\] must have three', proposal_nums=[100])
    fails(ValueError, 'predicted label 3, but only 1 of', classes=('class 0', 'clas 1'))
    samples[3]['img_id'] = 77
    fails(ValueError, "image 77 is not in the metric's annotations")
    content['annotations'][0]['segmentation'] = []
    samples[0]['pred_instances']['masks'] = []
    fails(ValueError, 'has no segmentation', metric='segm')
    del content['annotations'][0]['area']
    fails(ValueError, 'has no area')


def test_masks_are_encoded_byte_for_byte():
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape = rng.integers((0, 1, 1), (5, 9, 30))
        masks = rng.random(shape) < rng.choice([0, 0.05, 0.5, 0.95, 1], (shape[0], 1, 1))
        for given in (masks, masks.astype(np.float32), masks[:, ::-1].swapaxes(1, 2)):
            assert list(encode_masks(given)) == encode_mask_results(given)


def test_long_runs_are_encoded_byte_for_byte():
    masks = np.zeros((5, 1201, 1003), bool)
    masks[1] = masks[2, -1, -1] = masks[3, 5:700, 990:] = masks[4, 0, 0] = masks[4, 9:, 2] = True
    assert list(encode_masks(torch.from_numpy(masks))) == encode_mask_results(masks)


def test_without_hotcoco_one_line_says_what_to_install():
    code = "import sys; sys.modules['hotcoco'] = None; import mmext; mmext.FastCocoMetric"
    assert 'FastCocoMetric needs hotcoco: pip install hotcoco' in python(code, status=1)


@pytest.mark.slow
@pytest.mark.stack
def test_a_runner_gets_the_same_figures_from_mask_rcnn(real_data, tmp_path, fresh_cache):
    scene = real_data / 'buildings/sample_geotiff.tif'
    config = mask_rcnn_config(scene, scene.with_name('geotiff_labels.geojson'), 40)
    loader = config['test_dataloader']
    config['test_dataloader'] = loader | dict(dataset=loader['dataset'] | dict(test_mode=True))
    options = dict(metric=ALL, iou_thrs=np.array([0.05, 0.1, 0.5]))
    runner = build(tmp_path, config | dict(runner_type='ResilientRunner'))
    runner.train()
    evaluator = runner.test_loop.evaluator
    evaluator.metrics = [CocoMetric(**options), mmext.FastCocoMetric(prefix='fast', **options)]
    evaluator.dataset_meta = dict(classes=('building',))
    figures = runner.test()
    stock, fast = ([v for k, v in figures.items() if k.startswith(p)] for p in ('coco', 'fast'))
    assert stock == fast and len(fast) == 18 and figures['fast/segm_mAP'] > 0
