"""Parts of mmdet that expect a small RGB file either work on tiles, or are refused."""

import cv2
import numpy as np
import pytest
import torch
from mmcv.transforms import BaseTransform, Compose
from mmdet.apis import inference_detector, init_detector
from mmdet.models import DetDataPreprocessor
from mmengine.config import Config
from mmengine.registry import init_default_scope
from shapely import box

import mmext
from mmext.cli import main
from tests.support.detectors import detector_config
from tests.support.runs import On, build
from tests.support.scenes import PIPELINE, mosaic, tiles, write_labels, write_scene


@pytest.fixture
def pixels(tmp_path):
    init_default_scope('mmdet')
    write_labels(tmp_path / 'a.json', [box(70, 10, 100, 40)], ['a'])
    return write_scene(tmp_path / 'a.tif', 128, 64, count=4, photometric='minisblack')


@pytest.fixture
def config(tmp_path, pixels):
    def make(**options):
        dataset = dict(
            type='CachedRasterDataset',
            data_root=str(tmp_path),
            scenes='a.tif',
            ann_file='a.json',
            label_field='kind',
            metainfo=dict(classes=('a', 'b')),
            tile_size=64,
            bands=[1, 2, 3],
            pipeline=PIPELINE,
        )
        dataset |= options
        loader = dict(batch_size=2, sampler=dict(type='DefaultSampler', shuffle=False))
        made = detector_config(
            train_dataloader=dict(loader, dataset=dataset),
            train_cfg=dict(by_epoch=True, max_epochs=2),
            custom_imports=dict(imports=['mmext']),
        )
        for mode in ('val', 'test'):
            made[f'{mode}_dataloader'] = dict(loader, dataset=dict(dataset, test_mode=True))
            made |= {f'{mode}_cfg': {}, f'{mode}_evaluator': dict(type='SceneCocoMetric')}
        return made

    return make


def weights_of(tmp_path, config, **meta):
    path = tmp_path / 'weights.pth'
    torch.save(dict(state_dict=build(tmp_path / 'w', config).model.state_dict(), meta=meta), path)
    return path


def test_switch_to_whole_scenes_is_refused_before_the_first_step(tmp_path, config):
    steps = [dict(type='LoadImageFromFile'), *PIPELINE[1:]]
    hook = dict(type='PipelineSwitchHook', switch_epoch=1, switch_pipeline=steps)
    runner = build(tmp_path, config() | dict(custom_hooks=[hook]))
    with pytest.raises(ValueError, match=r"LoadImageFromFile would load .* PipelineSwitchHook's"):
        runner.train()
    assert runner.iter == 0
    with pytest.raises(ValueError, match='LoadImageFromFile would load the whole scene'):
        runner.train_dataloader.dataset.pipeline = Compose(steps)


def test_switch_to_another_pipeline_of_tiles(tmp_path, config):
    steps = [*PIPELINE[:2], dict(type='Resize', scale=(32, 32)), PIPELINE[2]]
    hook, sides = dict(type='PipelineSwitchHook', switch_epoch=1, switch_pipeline=steps), []
    watch = On(
        before_train_iter=lambda _, data_batch, **__: sides.append(data_batch['inputs'][0].shape)
    )
    build(tmp_path, config() | dict(custom_hooks=[hook]), [watch]).train()
    assert sides == [(3, 64, 64), (3, 32, 32)]


def test_any_loader_of_whole_scenes_is_refused(tmp_path, pixels):
    def load(results):
        return dict(results, img=pixels, img_shape=(64, 128), ori_shape=(64, 128))

    with pytest.raises(ValueError, match='first step would load the whole scene'):
        tiles(tmp_path, tile_size=64, pipeline=[load, PIPELINE[2]])[0]
    nested = dict(type='RandomChoice', transforms=[[dict(type='LoadImageFromFile')]])
    with pytest.raises(ValueError, match='LoadImageFromFile would load the whole scene'):
        tiles(tmp_path, pipeline=[nested])


def test_semantic_map_is_refused(tmp_path, pixels):
    with pytest.raises(ValueError, match='with_seg=True, but tiles have no semantic map'):
        tiles(tmp_path, pipeline=[PIPELINE[0], dict(type='LoadAnnotations', with_seg=True)])


def test_step_that_drops_the_fourth_band_is_refused(tmp_path, pixels):
    class Colours(BaseTransform):
        __module__ = 'mmdet.datasets.transforms.later'

        def transform(self, results):
            return dict(results, img=results['img'][..., :3])

    nested = dict(type='RandomApply', transforms=[Colours()], prob=1)
    with pytest.raises(ValueError, match='Colours keeps only 3 of the 4 channels'):
        tiles(tmp_path, pipeline=[PIPELINE[0], nested])[0]
    assert tiles(tmp_path, bands=[1, 2, 3], pipeline=[PIPELINE[0], nested])[0]['img'].shape[2] == 3


def test_yolox_colour_step_changes_three_of_four_bands(tmp_path, pixels):
    def augmented(bands):
        dataset = tiles(
            tmp_path, bands=bands, pipeline=[PIPELINE[0], dict(type='YOLOXHSVRandomAug')]
        )
        np.random.seed(0)
        return dataset[0]['img']

    three = augmented([1, 2, 3])
    assert (three != pixels[..., :3]).any()
    np.testing.assert_array_equal(augmented([1, 2, 3, 4]), np.dstack([three, pixels[..., 3]]))


def test_a_script_that_calls_such_a_preprocessor_by_itself_is_refused(tmp_path, pixels):
    preprocessor = DetDataPreprocessor(bgr_to_rgb=True)
    tile = tiles(tmp_path, bands=None, pipeline=[PIPELINE[0], dict(type='PackDetInputs')])[0]
    with pytest.raises(ValueError, match="bgr_to_rgb keeps only 3 of the tiles' 4 channels"):
        preprocessor(dict(inputs=[tile['inputs']], data_samples=[tile['data_samples']]))


def test_preprocessor_that_drops_the_fourth_band_is_refused(tmp_path, config):
    options = config(bands=None)
    with pytest.raises(ValueError, match="bgr_to_rgb keeps only 3 of the tiles' 4 channels"):
        build(tmp_path, options).train()
    options['model']['data_preprocessor'].update(mean=[60], std=[30], bgr_to_rgb=False)
    options['model']['backbone']['in_channels'] = 4
    assert 'coco/bbox_mAP' in build(tmp_path, options).val()


def test_inference_api_reads_as_the_dataset_does(tmp_path, config):
    view = dict(bands=[4, 1, 2], crs='EPSG:3857', resolution=1)
    model, seen = init_detector(Config(config(**view)), device='cpu'), []
    model.data_preprocessor.register_forward_pre_hook(
        lambda _, args: seen.extend(args[0]['inputs'])
    )
    inference_detector(model, str(tmp_path / 'a.tif'))
    dataset = tiles(tmp_path, **view)
    expected, by_path = mosaic(dataset), dict(img_path=tmp_path / 'a.tif')
    np.testing.assert_array_equal(seen[0].permute(1, 2, 0), expected)
    for step in (dataset.pipeline, mmext.LoadRasterTile(**view)):
        np.testing.assert_array_equal(step(dict(by_path))['img'], expected)
    with pytest.raises(ValueError, match='give these options to the dataset'):
        tiles(tmp_path, pipeline=[mmext.LoadRasterTile(**view)])


def test_loader_on_its_own_says_what_it_assumes(tmp_path, pixels, log):
    loaded = mmext.LoadRasterTile()(dict(img_path=str(tmp_path / 'a.tif')))['img']
    np.testing.assert_array_equal(loaded, pixels)
    assert 'reads the default bands without a warp' in log()


def test_visualization_hook_draws_each_tile(tmp_path, config):
    # A colour for each tile and not noise, since matplotlib shifts what it draws by a pixel.
    left, right = [10, 60, 110], [200, 150, 100]
    pixels = np.full((64, 128, 3), left, np.uint8)
    pixels[:, 64:] = right
    write_scene(tmp_path / 'a.tif', pixels=pixels)
    options = config() | dict(
        visualizer=dict(type='DetLocalVisualizer', vis_backends=[dict(type='LocalVisBackend')])
    )
    options['default_hooks']['visualization'] = dict(type='DetVisualizationHook', score_thr=1)
    weights, path = weights_of(tmp_path, options), tmp_path / 'config.py'
    Config(options).dump(path)
    words = ['test', path, weights, '--work-dir', tmp_path / 'out', '--show-dir', 'drawn']
    assert main(list(map(str, words))) == 0
    first, second = sorted(tmp_path.glob('out/*/drawn/*'))
    assert (first.name, second.name) == ('a_0_0.png', 'a_64_0.png')
    # Labels are drawn on the left half, and predictions on the right.
    labelled, predicted = np.split(cv2.imread(str(second)), 2, axis=1)
    assert predicted.shape == (64, 64, 3) and (predicted == right).all()
    assert (labelled != predicted)[38:42, 6:36].any() and (labelled == predicted)[48:].all()

    options['default_hooks']['visualization'].update(draw=True, interval=1)
    build(tmp_path / 'val', options).val()
    (picture,) = tmp_path.glob('val/*/vis_data/vis_image/*')
    np.testing.assert_array_equal(cv2.imread(str(picture))[:, 64:], pixels[:, :64])


@pytest.mark.parametrize('classes', [('a',), ('a', 'b', 'c')])
@pytest.mark.parametrize('mode', ['train', 'test'])
def test_num_classes_must_be_the_datasets(tmp_path, config, classes, mode):
    runner = build(tmp_path, config(metainfo=dict(classes=classes)))
    with pytest.raises(ValueError, match=f'bbox_head has num_classes=2, .* has {len(classes)} cl'):
        getattr(runner, mode)()


def test_too_few_classes_end_a_job_on_any_dataset(tmp_path):
    options = detector_config(runner_type='ResilientRunner')
    options['model']['bbox_head']['num_classes'] = 1
    with pytest.raises(RuntimeError, match='num_classes=1, but the dataset has 2 classes'):
        build(tmp_path, options).train()


@pytest.mark.parametrize(
    ('changes', 'classes', 'message'),
    [
        (dict(num_classes=5), None, 'no usable values for 2 .*atss_cls'),
        (dict(stacked_convs=3), None, 'deeper model, which also has bbox_head.cls_convs'),
        ({}, ('b', 'a'), 'in another order'),
    ],
)
def test_checkpoint_that_does_not_fit_gets_no_score(tmp_path, config, changes, classes, message):
    trained = config()
    trained['model']['bbox_head'].update(changes)
    weights = weights_of(tmp_path, trained, dataset_meta=dict(classes=classes))
    Config(config()).dump(tmp_path / 'config.py')
    with pytest.raises(ValueError, match=message):
        main(['test', str(tmp_path / 'config.py'), str(weights), '--work-dir', str(tmp_path)])
    with pytest.raises(ValueError, match=message):
        mmext.predict_scenes(Config(config()), weights, tmp_path / 'a.tif', tmp_path / 'a.gpkg')
