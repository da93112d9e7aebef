"""CachedRasterDataset under SharedDataset: the same tiles, from one index that follows the files."""

import time

import numpy as np
import pytest
import rasterio
import shapely
from mmengine.registry import DATASETS
from torch.utils.data import DataLoader

import mmext
from mmext.geo import indexing
from tests.coco.test_shared_dataset import mapped_inodes
from tests.support.ranks import run_ranks
from tests.support.scenes import CRS, on_map, write_labels, write_scene

SHAPES = [shapely.Point(120, 60).buffer(25), shapely.box(5, 5, 30, 40)]


@pytest.fixture
def config(tmp_path):
    for seed, name in enumerate('abc'):
        write_scene(tmp_path / f'data/{name}.tif', seed=seed)
    for name in 'ab':
        write_labels(tmp_path / f'data/{name}.json', SHAPES)
    return dict(
        type='CachedRasterDataset',
        data_root=str(tmp_path / 'data'),
        scenes='*.tif',
        ann_file='{stem}.json',
        metainfo=dict(classes=('tree',)),
        tile_size=128,
        overlap=16,
        pipeline=[dict(type='LoadRasterTile')],
    )


def facts(sample):
    scene = sample.pop('reader').scene
    return dict(sample, img=sample['img'].tobytes(), grid=scene.grid, nodata=scene.nodata)


def everything(dataset):
    return [facts(dataset[i]) for i in range(len(dataset))], dataset.tile_layout().tolist()


@pytest.mark.parametrize(
    'options',
    [{}, dict(indices=[7, 1]), dict(filter_cfg=dict(filter_empty_gt=True, filter_nodata=True))],
)
def test_second_start_opens_nothing_and_gives_the_same(config, tmp_path, monkeypatch, log, options):
    config |= options
    expected = everything(DATASETS.build(config))
    assert everything(mmext.SharedDataset(config, tmp_path / 'index')) == expected
    monkeypatch.setattr(indexing, 'find_scenes', None)
    assert everything(mmext.SharedDataset(config, tmp_path / 'index')) == expected
    assert log().count('4 objects; 1 scenes without a label file') == 3


def write_sidecar(data, nodata):
    band = f'<PAMRasterBand band="3"><NoDataValue>{nodata}</NoDataValue></PAMRasterBand>'
    text = band + band.replace('"3"', '"1"')
    (data / 'a.tif.aux.xml').write_text(f'<PAMDataset>{text}</PAMDataset>')


def test_every_change_to_the_files_is_noticed(config, tmp_path):
    data = tmp_path / 'data'
    changes = [
        lambda: None,
        lambda: write_labels(data / 'a.json', SHAPES[:1]),
        lambda: write_labels(data / 'c.json', SHAPES),
        lambda: write_scene(data / 'b.tif', 200, 200),
        lambda: write_scene(data / 'd.tif'),
        lambda: (data / 'c.tif').unlink(),
        lambda: write_sidecar(data, 3),
        lambda: write_sidecar(data, 4),
        lambda: config.update(overlap=32),
    ]
    earlier = None
    for change in changes:
        time.sleep(0.02)  # File times move in ticks.
        change()
        expected = everything(DATASETS.build(config))
        assert everything(mmext.SharedDataset(config, data / 'index')) == expected != earlier
        earlier = expected


def test_a_shapefiles_other_parts_are_watched(config, tmp_path):
    import pyogrio

    wkb = shapely.to_wkb([on_map(shape) for shape in SHAPES])
    for name, kinds in (('data/all', ['tree', 'tree']), ('other', ['tree', 'bush'])):
        columns = [np.array(kinds, object)], ['kind']
        pyogrio.raw.write(f'{tmp_path}/{name}.shp', wkb, *columns, geometry_type='Polygon', crs=CRS)
    config.update(ann_file='all.shp', label_field='kind')
    assert len(mmext.SharedDataset(config, tmp_path / 'index')[0]['instances']) == 2
    (tmp_path / 'data/all.dbf').write_bytes((tmp_path / 'other.dbf').read_bytes())
    assert len(mmext.SharedDataset(config, tmp_path / 'index')[0]['instances']) == 1


def with_maps(sample):
    return facts(sample), mapped_inodes()


def start_on_rank(rank, config):
    import torch.distributed as dist

    opened = []
    rasterio.open, plain_open = (
        lambda *a, **k: opened.append(a) or plain_open(*a, **k),
        rasterio.open,
    )
    dataset = mmext.SharedDataset(config)
    dist.barrier()
    assert not opened
    options = dict(num_workers=1, multiprocessing_context=('fork', 'spawn')[rank], timeout=60)
    samples, maps = zip(*DataLoader(dataset, None, collate_fn=with_maps, **options), strict=True)
    return list(samples), mapped_inodes(), maps[-1]


@pytest.mark.slow
def test_ranks_and_workers_map_one_index(config):
    first, second = run_ranks(start_on_rank, 2, config)
    assert first == second and first[1] == first[2] and len(first[1]) == 1
    assert first[0] == everything(DATASETS.build(config))[0]


def test_a_mistake_gives_its_usual_error(config):
    with pytest.raises(FileNotFoundError, match='no label file matches'):
        mmext.SharedDataset(config | dict(ann_file='none.json'))
