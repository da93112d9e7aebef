"""COCO files as tools export them, under the two lines alone."""

import json

import cv2
import numpy as np
import pytest
import torch
from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS, MODELS
from mmengine.config import Config
from mmengine.model import BaseModel
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

from mmext.compat.datasets import leaf_configs, leaves
from mmext.data.coco.checked_dataset import checking_labels, label_counts_of
from mmext.data.coco.label_checks import label_problems
from tests.support.coco import write_album
from tests.support.detectors import detector_config
from tests.support.mask_rcnn import STOCK_CONFIGS
from tests.support.runs import Count, On, build, findings, log_text

COMMON, RARE = dict(id=1, name='common'), dict(id=2, name='rare')


@MODELS.register_module(force=True)
class Oracle(BaseModel):
    """Finds the album's box, whose class is 'rare' in the bright photographs."""

    def __init__(self, rare=1):
        super().__init__()
        self.rare, self.weight = rare, torch.nn.Parameter(torch.ones(1))

    def forward(self, inputs, data_samples, mode):
        if mode == 'loss':
            return dict(loss=self.weight.square())
        for image, sample in zip(inputs, data_samples, strict=True):
            masks = torch.zeros(1, *sample.ori_shape, dtype=torch.bool)
            masks[:, 4:24, 4:24] = True
            sample.pred_instances = InstanceData(
                bboxes=torch.tensor([[4.0, 4, 24, 24]]),
                scores=torch.ones(1),
                labels=torch.tensor([self.rare if image.max() > 20 else 1 - self.rare]),
                masks=masks,
            )
        return data_samples


def album(root, change=None, **fields):
    """Of four photographs, the last is of the class 'rare'."""
    dataset = write_album(root, 4)
    content = json.loads((root / 'labels.json').read_text())
    for annotation in content['annotations']:
        annotation.update(dict(segmentation=[[4, 4, 24, 4, 24, 24, 4, 24]]), **fields)
    content['annotations'][3]['category_id'] = 2
    if change:
        change(content)
    (root / 'labels.json').write_text(json.dumps(content))
    return dataset


def job(train, val=None, metric=(), **overrides):
    loader = dict(batch_size=2, sampler=dict(type='DefaultSampler', shuffle=False))
    config = detector_config(
        runner_type='ResilientRunner',
        resilience=dict(hooks=False),
        model=dict(type='Oracle'),
        train_dataloader=dict(loader, dataset=train),
        train_cfg=dict(by_epoch=True, max_epochs=1),
    )
    for mode in ('val', 'test') if val else ():
        scorer = dict(type='CocoMetric', ann_file=f'{val["data_root"]}/labels.json', classwise=True)
        config[f'{mode}_dataloader'] = dict(loader, dataset=dict(val, test_mode=True))
        config |= {f'{mode}_cfg': {}, f'{mode}_evaluator': scorer | dict(metric)}
    return config | overrides


def trained(folder, config):
    """The names of the classes that were taught, and the validation's figures."""
    taught, figures = [], {}

    def note(runner, batch_idx, data_batch):
        names = runner.train_dataloader.dataset.metainfo['classes']
        taught.extend(names[n] for s in data_batch['data_samples'] for n in s.gt_instances.labels)

    hook = On(before_train_iter=note, after_val_epoch=lambda _, metrics: figures.update(metrics))
    build(folder / 'run', config, [hook]).train()
    return taught, figures


def refusal(folder, config):
    runner = build(folder / 'run', config, [On(before_train=lambda _: pytest.fail('it trains'))])
    with pytest.raises(ValueError) as caught:
        runner.train()
    return str(caught.value)


def listing(*categories):
    return lambda content: content.update(categories=list(categories))


def without(key):
    return lambda content: [annotation.pop(key) for annotation in content['annotations']]


def other_ids(content):
    content['categories'] = [dict(id=5, name='rare'), dict(id=9, name='common')]
    for annotation in content['annotations']:
        annotation['category_id'] = {1: 9, 2: 5}[annotation['category_id']]


def two_points_first(content):
    content['annotations'][0]['segmentation'].insert(0, [5, 5, 6, 6])


def turned(content):
    for annotation in content['annotations']:
        annotation.update(segmentation=[], attributes=dict(rotation=90.0))


EXPORTS = dict(
    other_order=listing(RARE, COMMON),
    other_ids=other_ids,
    heading=listing(dict(id=0, name='rare', supercategory='none'), COMMON, RARE),
    no_area=without('area'),
    area_of_0=lambda content: [one.update(area=0) for one in content['annotations']],
    no_iscrowd=without('iscrowd'),
    two_points=two_points_first,
    no_box=lambda c: c['annotations'].append(dict(id=9, image_id=0, category_id=1, bbox=[])),
)


@pytest.mark.parametrize('export', EXPORTS)
@pytest.mark.parametrize('kind', ['CocoMetric', 'FastCocoMetric'])
def test_classes_are_taught_and_scored_by_name(tmp_path, export, kind):
    data = album(tmp_path / 'data', EXPORTS[export])
    taught, figures = trained(tmp_path, job(data, data, dict(type=kind, metric=['bbox', 'segm'])))
    assert taught == ['common'] * 3 + ['rare']
    # The first label has the id 0, which pycocotools would count as a miss.
    assert figures['coco/bbox_mAP'] == figures['coco/segm_mAP'] == 1


def test_validation_file_in_another_order_keeps_its_ids_and_each_class_its_figure(tmp_path):
    def misplace_the_rare_one(content):
        content['annotations'][3]['bbox'] = [20, 20, 9, 9]
        other_ids(content)

    train, val = album(tmp_path / 'train'), album(tmp_path / 'val', misplace_the_rare_one)
    _, figures = trained(tmp_path, job(train, val, dict(outfile_prefix=str(tmp_path / 'out'))))
    assert (figures['coco/common_precision'], figures['coco/rare_precision']) == (1, 0)
    results = json.loads((tmp_path / 'out.bbox.json').read_text())
    assert [one['category_id'] for one in results] == [9, 9, 9, 5]


def test_category_that_the_validation_file_lacks(tmp_path):
    def only_rare(content):
        content.update(categories=[RARE], annotations=content['annotations'][3:])

    config = job(album(tmp_path / 'train'), album(tmp_path / 'val', only_rare))
    assert trained(tmp_path, config)[1]['coco/bbox_mAP'] == 1


def test_turned_box_from_cvat(tmp_path):
    config = job(album(tmp_path, turned, bbox=[4, 10, 20, 4]))
    runner = build(tmp_path / 'run', config)
    assert runner.train_dataloader.dataset.get_data_info(0)['instances'][0]['bbox'] == [
        12,
        2,
        16,
        22,
    ]


def test_one_line_accounts_for_every_label(tmp_path):
    def add(content):
        content['categories'].append(dict(id=3, name='stump'))
        odd = [dict(category_id=3), dict(iscrowd=1), dict(bbox=[99, 9, 5, 5]), dict(image_id=77)]
        odd += [dict(bbox=[1, 1, 0.5, 9]), dict(ignore=True), dict(bbox=None), dict(area=0)]
        first = content['annotations'][0]
        content['annotations'] += [first | own | dict(id=n) for n, own in enumerate(odd, 10)]

    trained(tmp_path, job(album(tmp_path / 'data', add)))
    (line,) = (line for line in log_text(tmp_path / 'run').splitlines() if 'Left out' in line)
    assert line.partition('labels.json ')[2] == (
        'has the labels common 4, rare 1. Left out: 1 crowds, which are ignored, 1 of other '
        "categories ['stump'], 1 of images that the file does not list, 1 without a box, 1 marked "
        "ignore, 1 with a side under 1 px, 1 outside their image. 1 state no area, and get their box's."
    )


@pytest.mark.parametrize(
    ('change', 'fields', 'words'),
    [
        (None, dict(iscrowd=1), '"iscrowd": 0'),
        (lambda content: content['annotations'][3].update(iscrowd=1), {}, "labels of ['rare']"),
        (None, dict(bbox=[0.1, 0.1, 0.5, 0.5]), '4 with a side under 1 px'),
        (listing(dict(id=1, name='oak'), dict(id=2, name='pine')), {}, "classes=('oak', 'pine')"),
        (listing(COMMON, dict(id=2, name='Rare')), {}, "labels of 'Rare' would be background"),
        (lambda content: content['images'][2].pop('width'), {}, "lacks the key 'width'"),
    ],
)
def test_labels_that_teach_nothing_are_refused(tmp_path, change, fields, words):
    message = refusal(tmp_path, job(album(tmp_path / 'data', change, **fields)))
    assert words in message and 'labels.json' in message


def test_what_would_end_the_first_validation_is_refused_at_the_start(tmp_path):
    data, bare = album(tmp_path / 'data'), album(tmp_path / 'bare', without('segmentation'))
    model = detector_config()['model']
    model['bbox_head']['num_classes'] = 80
    assert 'num_classes=80' in refusal(tmp_path, job(data, data, model=model))
    swapped = dict(data, metainfo=dict(classes=('rare', 'common')))
    model['bbox_head']['num_classes'] = 2
    assert "classes=('common', 'rare')" in refusal(tmp_path, job(data, swapped, model=model))
    assert "take 'segm' out" in refusal(tmp_path, job(data, bare, dict(metric='segm')))
    bare['pipeline'][1]['with_mask'] = True
    assert 'with_mask=True' in refusal(tmp_path, job(data, bare))

    album(tmp_path / 'other', lambda content: content['images'].pop())
    other = dict(ann_file=str(tmp_path / 'other/labels.json'))
    assert f"ann_file='{tmp_path}/data/labels.json'" in refusal(tmp_path, job(data, data, other))
    val = album(tmp_path / 'val')
    cv2.imwrite(str(tmp_path / 'val/2.jpg'), np.zeros((16, 24, 3), np.uint8))
    assert '2.jpg cannot be loaded' in refusal(tmp_path, job(data, val))


def test_jpeg_that_is_cut_short_and_photo_of_another_size_are_bad_samples(tmp_path):
    config = job(album(tmp_path), resilience=dict(hooks=False, max_bad_samples=2))
    noise = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    whole = cv2.imencode('.jpg', noise)[1].tobytes()
    (tmp_path / '1.jpg').write_bytes(whole[:-500])
    (tmp_path / '2.jpg').write_bytes(whole + b'what some cameras append')
    cv2.imwrite(str(tmp_path / '3.jpg'), noise[::2, ::2])
    trained(tmp_path, config)
    found = {one['files'][0][-5:]: one['message'] for one in findings(tmp_path / 'run')}
    assert set(found) == {'1.jpg', '3.jpg'} and '24 x 16 pixels' in found['3.jpg']


def test_weights_from_the_stock_runner_keep_the_order_of_their_file(tmp_path):
    data, saving = album(tmp_path / 'data', listing(RARE, COMMON)), dict(type='CheckpointHook')
    stock = job(data, model=dict(type='Oracle', rare=0), default_hooks=dict(checkpoint=saving))
    del stock['runner_type']
    build(tmp_path / 'stock', stock).train()
    given = dict(model=stock['model'], load_from=str(tmp_path / 'stock/epoch_1.pth'))
    longer = dict(given, resume=True, train_cfg=dict(by_epoch=True, max_epochs=2))
    longer['default_hooks'] = stock['default_hooks']
    remedy = "metainfo=dict(classes=('rare', 'common'))"
    with pytest.raises(ValueError) as caught:
        build(tmp_path / 'test', job(data, data, **given)).test()
    assert remedy in str(caught.value)
    with pytest.raises(ValueError) as caught:
        build(tmp_path / 'stock', job(data, **longer | dict(load_from=None))).train()
    assert remedy in str(caught.value)

    data['metainfo'] = dict(classes=('rare', 'common'))
    assert build(tmp_path / 'test', job(data, data, **given)).test()['coco/bbox_mAP'] == 1
    build(tmp_path / 'stock', job(data, **longer | dict(load_from=None))).train()
    assert (tmp_path / 'stock/epoch_2.pth').exists()


class WithoutEmpty(CocoDataset):
    def load_data_list(self):
        return [record for record in super().load_data_list() if record['instances']]


class ByItself(CocoDataset):
    def load_data_list(self):
        self.cat_ids = [2, 1]
        return [dict(img_path='0.jpg', instances=[])]


def test_subclasses_number_their_classes_as_the_validation_does(tmp_path):
    data = album(tmp_path / 'data', listing(RARE, COMMON))
    assert trained(tmp_path, job(dict(data, type=WithoutEmpty), data))[0][-1] == 'rare'
    assert "classes=('rare', 'common')" in refusal(tmp_path, job(dict(data, type=ByItself), data))


def test_metrics_of_open_vocabulary_and_of_several_datasets(tmp_path):
    data = album(tmp_path / 'a')
    data['metainfo'] = dict(data['metainfo'], base_classes=('common',), novel_classes=('rare',))
    config = job(data, data, dict(type='OVCocoMetric', classwise=False))
    assert trained(tmp_path, config)[1]['coco/novel_ap'] == pytest.approx(1)

    other = album(tmp_path / 'b', listing(dict(id=2, name='y'), dict(id=1, name='x')))
    parts = [
        dict(data, test_mode=True),
        dict(other, test_mode=True, metainfo=dict(classes=('x', 'y'))),
    ]
    metrics = [dict(type='CocoMetric', ann_file=f'{own["data_root"]}/labels.json') for own in parts]
    config.update(
        val_evaluator=dict(type='MultiDatasetsEvaluator', metrics=metrics, dataset_prefixes='ab')
    )
    config['val_dataloader']['dataset'] = dict(type='ConcatDataset', datasets=parts)
    figures = build(tmp_path / 'both', config).val()
    assert figures['a/coco/bbox_mAP'] == figures['b/coco/bbox_mAP'] == 1


@pytest.mark.parametrize(
    'name',
    [
        'mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py',
        'cityscapes/mask-rcnn_r50_fpn_1x_cityscapes.py',
        'yolox/yolox_nano_8xb8-300e_coco.py',
        'soft_teacher/soft-teacher_faster-rcnn_r50-caffe_fpn_180k_semi-0.1-coco.py',
    ],
)
def test_clean_labels_give_mmdets_own_configs_their_stock_records(tmp_path, name):
    init_default_scope('mmdet')
    options = Config.fromfile(STOCK_CONFIGS / name).train_dataloader.dataset
    classes = DATASETS.get(leaf_configs(options)[0].type).METAINFO['classes']
    album(tmp_path, listing(*(dict(id=n, name=own) for n, own in enumerate(classes, 1))))
    for leaf in leaf_configs(options):
        leaf.update(data_root=str(tmp_path), ann_file='labels.json')
    stock = DATASETS.build(options)
    with checking_labels():
        checked = DATASETS.build(options)
    records = [[own.get_data_info(i) for i in range(len(own))] for own in (stock, checked)]
    assert records[0] == records[1] != [] and all(map(label_counts_of, leaves(checked)))
    assert list(label_problems(None, dict(train=checked))) == []


class OwnMetric(Count):
    cat_ids = None


def test_a_metric_that_numbers_the_classes_by_itself_needs_the_files_order(tmp_path):
    data = album(tmp_path / 'data', listing(RARE, COMMON))
    config = job(data, data, val_evaluator=dict(type=OwnMetric))
    assert "classes=('rare', 'common')" in refusal(tmp_path, config)
