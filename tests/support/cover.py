"""Land cover that a tiny segmentor learns in seconds, and that segmentor's config."""

import cv2
import numpy as np
import rasterio
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from mmengine.structures import PixelData
from rasterio import Affine

from .scenes import TRANSFORM, write_scene

CLASSES = ('water', 'forest', 'town')
VALUES = (10, 20, 50)
PALETTE = [(0, 100, 200), (0, 100, 0), (250, 0, 0)]
SEG_PIPELINE = [
    dict(type='LoadRasterTile'),
    dict(type='mmseg.LoadAnnotations'),
    dict(type='mmseg.PackSegInputs'),
]


@MODELS.register_module(force=True)
class BrightestBand(BaseModel):
    def forward(self, inputs, data_samples, mode):
        for image, sample in zip(inputs, data_samples, strict=True):
            sample.seg_logits = PixelData(data=image / 20)
            sample.pred_sem_seg = PixelData(data=image.argmax(dim=0, keepdim=True))
        return data_samples


def patches(width, height, seed=0, side=24):
    """Class numbers, in blobs of about ``side`` pixels."""
    coarse = np.random.default_rng(seed).random((height // side + 2, width // side + 2, 3))
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC).argmax(2).astype('u1')


def imagery_of(classes, count=3, dtype='uint8', seed=0):
    """Each class is bright in one band, under noise."""
    noise = np.random.default_rng(seed).integers(1, 100, (*classes.shape, count))
    return (noise + 100 * (classes[..., None] == np.arange(count))).astype(dtype)


def write_classes(path, classes, values=VALUES, palette=PALETTE, **profile):
    """A label raster, in which 255 becomes nodata."""
    table = np.zeros(256, np.uint8)
    table[: len(values)] = values
    write_scene(path, pixels=table[classes][..., None], nodata=0, **profile)
    with rasterio.open(path, 'r+') as raster:
        raster.write_colormap(1, dict(zip(values, palette, strict=True)))


def write_cover(root, width=192, height=128, piece=None, **imagery):
    """``cover.tif``, and ``scenes/`` whole or in pieces of that side. Returns the class numbers."""
    classes = patches(width, height)
    pixels = imagery_of(classes, **imagery)
    write_classes(root / 'cover.tif', classes)
    side = piece or max(width, height)
    for row in range(0, height, side):
        for col in range(0, width, side):
            place = TRANSFORM * Affine.translation(col, row)
            part = pixels[row : row + side, col : col + side]
            write_scene(root / f'scenes/{row}_{col}.tif', pixels=part, transform=place)
    return classes


def seg_dataset(root, **options):
    usual = dict(
        type='CachedRasterSegDataset',
        data_root=str(root),
        scenes='scenes',
        ann_file='cover.tif',
        metainfo=dict(classes=CLASSES, values=VALUES, palette=PALETTE),
        tile_size=64,
        pipeline=SEG_PIPELINE,
    )
    return usual | options


def seg_config(root, channels=3, epochs=3, **dataset):
    scored = dict(
        batch_size=2,
        sampler=dict(type='DefaultSampler', shuffle=False),
        dataset=seg_dataset(root, **dict(test_mode=True, overlap=16) | dataset),
    )
    losses = [dict(type='CrossEntropyLoss', avg_non_ignore=True), dict(type='BalancedDiceLoss')]
    return dict(
        custom_imports=dict(imports=['mmext']),
        default_scope='mmseg',
        work_dir=str(root / 'run'),
        model=dict(
            type='EncoderDecoder',
            data_preprocessor=dict(type='SegBandPreprocessor', channels=channels),
            backbone=dict(
                type='UNet',
                base_channels=8,
                num_stages=2,
                strides=(1, 1),
                enc_num_convs=(1, 1),
                dec_num_convs=(1,),
                downsamples=(True,),
                enc_dilations=(1, 1),
                dec_dilations=(1,),
            ),
            decode_head=dict(
                type='FCNHead',
                in_channels=8,
                channels=8,
                num_convs=0,
                concat_input=False,
                dropout_ratio=0,
                num_classes=len(CLASSES),
                loss_decode=losses,
            ),
            test_cfg=dict(mode='whole'),
        ),
        train_dataloader=dict(
            batch_size=1, sampler=dict(type='TileSampler'), dataset=seg_dataset(root, **dataset)
        ),
        train_cfg=dict(by_epoch=True, max_epochs=epochs, val_interval=epochs),
        optim_wrapper=dict(optimizer=dict(type='Adam', lr=0.03)),
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', interval=epochs)),
        randomness=dict(seed=0),
        **{f'{mode}_dataloader': scored for mode in ('val', 'test')},
        **{f'{mode}_evaluator': dict(type='SceneIoUMetric') for mode in ('val', 'test')},
        val_cfg={},
        test_cfg={},
    )
