"""Real GeoTIFFs and label files."""

import json

import numpy as np
import rasterio
import shapely
from rasterio.transform import from_origin

import mmext

CRS = 'EPSG:32611'
TRANSFORM = from_origin(400_000, 3_750_000, 0.5, 0.5)
PIPELINE = [
    dict(type='LoadRasterTile'),
    dict(type='mmdet.LoadAnnotations'),
    dict(type='mmdet.PackDetInputs'),
]


def write_scene(
    path, width=300, height=200, count=3, dtype='uint8', seed=0, pixels=None, **profile
):
    """Returns the pixels, as H x W x C."""
    if pixels is None:
        pixels = np.random.default_rng(seed).integers(1, 120, (height, width, count)).astype(dtype)
    height, width, count = pixels.shape
    path.parent.mkdir(parents=True, exist_ok=True)
    profile = dict(driver='GTiff', crs=CRS, transform=TRANSFORM) | profile
    size = dict(width=width, height=height, count=count, dtype=pixels.dtype)
    with rasterio.open(path, 'w', **size, **profile) as raster:
        raster.write(pixels.transpose(2, 0, 1))
    return pixels


def on_map(geometry, transform=TRANSFORM):
    return shapely.affinity.affine_transform(geometry, transform.to_shapely())


def write_labels(path, geometries, kinds=None, transform=TRANSFORM, crs=CRS):
    """``geometries`` are in pixels."""
    features = [
        dict(
            type='Feature',
            properties=dict(kind=kind, note='x'),
            geometry=None
            if geometry is None
            else shapely.geometry.mapping(on_map(geometry, transform)),
        )
        for geometry, kind in zip(geometries, kinds or ['tree'] * len(geometries), strict=True)
    ]
    content = dict(type='FeatureCollection', features=features)
    if crs:
        content['crs'] = dict(type='name', properties=dict(name=crs))
    path.write_text(json.dumps(content))


def write_coco(path, images, annotations):
    """``images`` are file names or dicts, whose ids count from 1."""
    listed = [
        dict(id=number) | (image if isinstance(image, dict) else dict(file_name=image))
        for number, image in enumerate(images, 1)
    ]
    usual = dict(image_id=1, category_id=1)
    content = dict(
        images=listed,
        categories=[dict(id=1, name='tree')],
        annotations=[dict(usual, id=n) | own for n, own in enumerate(annotations, 1)],
    )
    path.write_text(json.dumps(content))


def write_mosaic(path, names, side):
    """A VRT of one-band scenes in a row."""
    sources = ''.join(
        f'<SimpleSource><SourceFilename relativeToVRT="1">{name}</SourceFilename>'
        f'<SrcRect xOff="0" yOff="0" xSize="{side}" ySize="{side}"/>'
        f'<DstRect xOff="{side * place}" yOff="0" xSize="{side}" ySize="{side}"/></SimpleSource>'
        for place, name in enumerate(names)
    )
    path.write_text(
        f'<VRTDataset rasterXSize="{side * len(names)}" rasterYSize="{side}">'
        f'<VRTRasterBand dataType="Byte" band="1">{sources}</VRTRasterBand></VRTDataset>'
    )


def tiles(root, scenes='*.tif', classes=('tree',), **options):
    options = dict(tile_size=128, pipeline=[mmext.LoadRasterTile()]) | options
    return mmext.CachedRasterDataset(
        data_root=root, scenes=scenes, metainfo=dict(classes=classes), **options
    )


def cut(pixels, window):
    col, row, width, height = window
    return pixels[row : row + height, col : col + width]


def mosaic(dataset):
    """The one scene of ``dataset``, put together from its tiles."""
    grid = dataset.readers[0].scene.grid
    samples = [dataset[i] for i in range(len(dataset))]
    whole = np.zeros((grid.height, grid.width, samples[0]['img'].shape[2]), samples[0]['img'].dtype)
    for sample in samples:
        cut(whole, sample['window'])[...] = sample['img']
    return whole


def scene_boxes(dataset):
    """The boxes of all tiles, in scene pixels."""
    infos = map(dataset.get_data_info, range(len(dataset)))
    boxes = [np.add(i['bbox'], info['window'][:2] * 2) for info in infos for i in info['instances']]
    return np.reshape(boxes, (-1, 4))


def write_blank_scenes(folder, count, side):
    """Scenes of one band that cost nothing to make or decode."""
    band = '<VRTRasterBand dataType="Byte" band="1"/>'
    for number in range(count):
        text = f'<VRTDataset rasterXSize="{side}" rasterYSize="{side}">{band}</VRTDataset>'
        (folder / f'{number:02}.vrt').write_text(text)
    return folder


def class_pixels(dataset, classes):
    """How many pixels each class has in the tiles."""
    masks = (dataset.mask(dataset.tile(index)) for index in range(len(dataset)))
    return sum(np.bincount(mask.ravel(), minlength=classes)[:classes] for mask in masks)
