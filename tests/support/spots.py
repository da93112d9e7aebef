"""A detector whose findings a test can plant, and the means to map with it."""

import cv2
import numpy as np
import pyogrio
import shapely
import torch
from mmengine.config import Config
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from mmengine.structures import InstanceData
from rasterio import Affine
from rasterio.features import rasterize

import mmext
from mmext.geo.io.geometry import apply_affine

from .scenes import PIPELINE, TRANSFORM, write_scene


@MODELS.register_module(force=True)
class BrightSpots(BaseModel):
    """Finds each patch above 100, whose mean over 255 is its score."""

    def forward(self, inputs, data_samples, mode):
        for image, sample in zip(inputs, data_samples, strict=True):
            grey = image[0].cpu().numpy()
            count, patches, stats, _ = cv2.connectedComponentsWithStats(np.uint8(grey > 100))
            masks = patches == np.arange(1, count)[:, None, None]
            boxes = np.hstack([stats[1:, :2], stats[1:, :2] + stats[1:, 2:4]])
            sample.pred_instances = InstanceData(
                bboxes=torch.tensor(boxes).float(),
                scores=torch.tensor([grey[mask].mean() / 255 for mask in masks]).float(),
                labels=torch.zeros(count - 1, dtype=torch.long),
                masks=torch.tensor(masks),
            ).to(image.device)
        return data_samples


@MODELS.register_module(force=True)
class GreyShapes(BaseModel):
    """Each value above 100 is an object, so objects may touch. Its score is that value over 255.

    Args:
        blind: Values that tiles miss: the first in the tiles at column 0, the second in the others.
    """

    def __init__(self, rotated=False, grown=0, blind=(0, 0)):
        super().__init__()
        self.rotated, self.grown, self.blind = rotated, grown, blind

    def forward(self, inputs, data_samples, mode):
        for image, sample in zip(inputs, data_samples, strict=True):
            grey = image[0].cpu().numpy()
            values = np.setdiff1d(grey[grey > 100], self.blind[bool(sample.window[0])])
            masks = (grey == values[:, None, None]).astype(np.uint8)
            for mask in masks:
                mask[:] = cv2.dilate(mask, np.ones((2 * self.grown + 1,) * 2))
            boxes = np.reshape([*map(self._box, masks)], (-1, 4 + self.rotated))
            sample.pred_instances = InstanceData(
                bboxes=torch.tensor(boxes).float(),
                scores=torch.tensor(values / 255).float(),
                labels=torch.zeros(len(values), dtype=torch.long),
                **{} if self.rotated else dict(masks=torch.tensor(masks > 0)),
            )
        return data_samples

    def _box(self, mask):
        if self.rotated:
            centre, sides, degrees = cv2.minAreaRect(cv2.findNonZero(mask).astype(np.float32) + 0.5)
            return *centre, *sides, np.radians(degrees)
        x, y, width, height = cv2.boundingRect(mask)
        return x, y, x + width, y + height


def drawn(shapes, width=192, height=128):
    """The pixels of a scene for ``GreyShapes``, in which the first shape has the highest score."""
    greys = ((shape, 250 - 5 * number) for number, shape in enumerate(shapes))
    return rasterize(greys, (height, width), fill=1, dtype='uint8')[..., None]


def slanted(x, y, length, width, degrees):
    """Turned clockwise on the screen."""
    upright = shapely.box(x - length / 2, y - width / 2, x + length / 2, y + width / 2)
    return shapely.affinity.rotate(upright, degrees)


def config_for(root, **options):
    dataset = dict(
        type='CachedRasterDataset',
        data_root=str(root),
        scenes='a.tif',
        metainfo=dict(classes=('tree',)),
        tile_size=64,
        test_mode=True,
        pipeline=PIPELINE,
    )
    loader = dict(sampler=dict(type='DefaultSampler', shuffle=False), dataset=dataset | options)
    return dict(
        custom_imports=dict(imports=[__name__]),
        default_scope='mmdet',
        model=dict(type='BrightSpots'),
        test_dataloader=loader,
        test_cfg={},
        test_evaluator=dict(type='SceneCocoMetric'),
    )


def no_weights(root):
    if not (path := root / 'none.pth').exists():
        torch.save(dict(state_dict={}), path)
    return path


def write_map(root, name='out.gpkg', scene='a.tif', dataset=None, overlap=0, **options):
    config = Config(config_for(root, overlap=overlap, **dataset or {}))
    return mmext.predict_scenes(config, no_weights(root), root / scene, root / name, **options)


def read_map(path):
    """The shapes, scores and scenes."""
    _, _, wkb, (_, scores, scenes) = pyogrio.raw.read(path.read_bytes())
    return shapely.from_wkb(wkb), scores, scenes


def predict(root, name='out.gpkg', *args, **options):
    write_map(root, name, *args, **options)
    return read_map(root / name)


def predict_words(root, scene, name, *flags, **dataset):
    """The arguments of ``mmext``."""
    if not (root / 'c.py').exists():
        Config(config_for(root, **dataset)).dump(root / 'c.py')
    words = 'predict', root / 'c.py', no_weights(root), root / scene, '-o', root / name, *flags
    return list(map(str, words))


def in_pixels(shapes):
    return shapely.bounds(apply_affine(shapes, ~TRANSFORM)).round(2).tolist()


def painted(patches, width=192, height=64):
    pixels = np.ones((height, width, 1), np.uint8)
    for (left, top, right, bottom), value in patches.items():
        pixels[top:bottom, left:right] = value
    return pixels


def planted(root, patches, name='a.tif', **profile):
    write_scene(root / name, pixels=painted(patches), **profile)


def orchard(side, seed=0, step=40):
    """Boxes that lie apart, each with its brightness."""
    rng = np.random.default_rng(seed)
    cells = [
        (x, y) for y in range(0, side - step + 1, step) for x in range(0, side - step + 1, step)
    ]
    lows = rng.integers(4, 14, (len(cells), 2)) + cells
    boxes = np.hstack([lows, lows + rng.integers(8, 22, lows.shape)]).tolist()
    return {tuple(box): int(rng.integers(130, 250)) for box in boxes}


def write_part(path, pixels, col, row, width, height, **profile):
    """A window of ``pixels`` as a scene in its own place."""
    place = TRANSFORM * Affine.translation(col, row)
    own = pixels[row : row + height, col : col + width]
    write_scene(path, pixels=own, **dict(transform=place) | profile)
