"""A detector's tiles cross the edges of adjoining files, which are still checked one by one."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
from rasterio import Affine

from mmext.cli import main
from mmext.dist.env import free_port
from mmext.inference import tasks
from tests.release import freeze
from tests.support.ranks import started, wait_until
from tests.support.scenes import PIPELINE, TRANSFORM, write_labels, write_scene
from tests.support.spots import (
    in_pixels,
    orchard,
    painted,
    predict,
    predict_words,
    read_map,
    write_map,
    write_part,
)

from .test_finishing import note_tiles
from .test_imagery import BOX, RGB, town, trained_on

TREES = orchard(240)
GROUND = painted(TREES, 240, 240)
STARTS = {0: 55, 55: 80, 135: 105}  # With each piece's side.


@pytest.fixture
def pieces(tmp_path, monkeypatch):
    """Nine files, whose edges go through trees. Returns the map of the uncut scene."""
    monkeypatch.setattr(tasks, '_TASK_PIXELS', 2 * 64**2)
    for row, height in STARTS.items():
        for col, width in STARTS.items():
            place = col, row, width, height
            write_part(tmp_path / f'in/{row}_{col}.tif', GROUND, *place, compress='deflate')
    write_scene(tmp_path / 'a.tif', pixels=GROUND)
    return predict(tmp_path, 'whole.gpkg', overlap=24)


def damage(path):
    """Its first strip, so that the file still opens."""
    with rasterio.open(path) as raster, path.open('r+b') as file:
        file.seek(int(raster.get_tag_item('BLOCK_OFFSET_0_0', 'TIFF', bidx=1)))
        file.write(b'\xff' * 20)


def run(root, scene='in', **options):
    """The map, and the first and the last report of progress."""
    steps = []
    found = predict(root, scene=scene, overlap=24, progress=lambda *s: steps.append(s), **options)
    return found, steps[0][0], steps[-1][1]


def test_pieces_give_the_map_of_the_whole_and_each_feature_names_its_file(tmp_path, pieces):
    (shapes, scores, names), _, tiles = run(tmp_path)
    assert shapely.equals_exact(shapes, pieces[0]).all() and (scores == pieces[1]).all()
    assert len(shapes) == len(TREES) and tiles == 36
    for (left, top, right, bottom), name in zip(in_pixels(shapes), names, strict=True):
        row, col = map(int, Path(name).stem.split('_'))
        assert 0 <= (left + right) / 2 - col <= STARTS[col]
        assert 0 <= (top + bottom) / 2 - row <= STARTS[row]


def test_small_files_stay_apart_if_tiles_are_resized_to_a_size(tmp_path, pieces):
    pipeline = [PIPELINE[0], dict(type='Resize', scale=(64, 64)), *PIPELINE[1:]]
    options = dict(pipeline=pipeline, tile_size=144)
    unstated, apart, joined = (
        run(tmp_path, name=f'{on}.gpkg', dataset=dict(options, mosaic=on))[2]
        for on in (None, False, True)
    )
    assert (unstated, apart, joined) == (9, 9, 4)


def test_files_stay_apart_when_asked(tmp_path, pieces):
    (shapes, *_), _, tiles = run(tmp_path, separate=True)
    assert len(shapes) > len(TREES) and tiles == (1 + 2 + 3) ** 2
    assert write_map(tmp_path, 'out.json', 'in', overlap=24, format='coco') == len(shapes)
    assert len({one['file_name'] for one in json.loads((tmp_path / 'out.json').read_text())}) == 9


def test_a_tile_in_a_gap_is_no_task(tmp_path, pieces):
    (tmp_path / 'in/135_135.tif').unlink()
    (shapes, *_), _, tiles = run(tmp_path)
    assert tiles == 36 - 4 and len(shapes) == sum(min(box[:2]) < 135 for box in TREES)


@pytest.mark.parametrize('stretch', [[], [dict(type='RescaleBands', percentiles=(0, 100))]])
@pytest.mark.parametrize('fault', [damage, lambda path: path.write_text('no raster')])
def test_a_bad_file_is_a_gap_until_it_is_mended(tmp_path, pieces, fault, stretch):
    options = dict(dataset=dict(pipeline=[PIPELINE[0], *stretch, *PIPELINE[1:]]), skip_bad=True)
    if stretch:  # Weights without a record of their imagery get each file's stretch.
        trained_on(tmp_path, GROUND, stretch, photometric='minisblack')
    good, (whole, *_) = (path := tmp_path / 'in/55_55.tif').read_bytes(), run(tmp_path, **options)
    path.unlink()
    without = run(tmp_path, **options)[0]
    path.write_bytes(good)
    fault(path)
    with pytest.raises(OSError, match=r'55_55\.tif.*--skip-bad'):
        run(tmp_path, dataset=options['dataset'])
    assert in_pixels(run(tmp_path, **options)[0][0]) == in_pixels(without[0])
    assert (tmp_path / 'out.gpkg.skipped.txt').read_text().splitlines()[1::2] == [str(path)]

    path.write_bytes(good)
    mended, kept, _ = run(tmp_path, resume=True, **options)
    assert in_pixels(mended[0]) == in_pixels(whole[0]) and not list(tmp_path.glob('out.gpkg.*'))
    assert stretch or kept == 36 - 16  # A stretch depends on all files.


@pytest.mark.parametrize(('has_record', 'count'), [(True, 1), (False, 2)])
def test_weights_from_before_surfaces_keep_a_stretch_for_each_file(tmp_path, has_record, count):
    ground = painted({(10, 5, 30, 20): 250, (90, 5, 110, 20): 50}, 128, 64)
    for col in (0, 64):
        write_part(tmp_path / f'in/{col}.tif', ground, col, 0, 64, 64)
    dataset = trained_on(tmp_path, ground, [dict(percentiles=(0, 100))], photometric='minisblack')
    if not has_record:
        (tmp_path / 'none.pth').unlink()
    assert write_map(tmp_path, scene='in', dataset=dataset) == count


def test_a_file_beside_the_aoi_completes_its_objects_and_one_far_off_is_not_read(tmp_path):
    ground = painted({(40, 5, 70, 20): 200}, 300, 64)
    for col in range(0, 300, 60):
        write_part(tmp_path / f'in/{col}.tif', ground, col, 0, 60, 64)
    write_labels(tmp_path / 'aoi.json', [shapely.box(0, 0, 60, 64)])
    trained_on(tmp_path, ground, photometric='MINISBLACK')
    write_part(tmp_path / 'in/240.tif', ground.repeat(2, 2), 240, 0, 60, 64)
    (shapes, _, names), *_ = run(tmp_path, aoi=tmp_path / 'aoi.json')
    assert in_pixels(shapes) == [[40, 5, 70, 20]] and names[0].endswith('/0.tif')


def test_converted_files_stay_on_one_grid(tmp_path):
    trained_on(tmp_path, town())
    fine = town().repeat(3, 0).repeat(3, 1).astype(np.uint16) * 257
    for start, end, profile in ((0, 100, RGB), (100, 288, dict(photometric='MINISBLACK'))):
        place = TRANSFORM * Affine.scale(1 / 3) * Affine.translation(start, 0)
        write_scene(
            tmp_path / f'in/{start}.tif', pixels=fine[:, start:end], transform=place, **profile
        )
    (shapes, scores, _), _, tiles = run(tmp_path)
    assert in_pixels(shapes) == [BOX] and scores == [0.8] and tiles == 2


def test_dates_of_a_surface_are_merged_when_asked(tmp_path, pieces):
    for col in (0, 120):
        write_part(tmp_path / f'in/later_{col}.tif', np.maximum(GROUND, 21) - 20, col, 0, 120, 240)
    assert len(run(tmp_path)[0][0]) == 2 * len(TREES)
    assert sorted(in_pixels(run(tmp_path, merge_dates=True)[0][0])) == sorted(map(list, TREES))


def on_a_machine(rank, root, port, words):
    """The first of two waits until the other has begun a task."""
    names = dict(SLURM_PROCID=rank, SLURM_NTASKS=2, SLURM_LOCALID=0, MASTER_PORT=port)
    os.environ.update({name: str(value) for name, value in names.items()})
    note_tiles(root, f'done{rank}', lambda _: rank or wait_until((root / 'done1').exists, 30))
    return main([*map(str, words[rank]), '--launcher', 'slurm'])


def test_another_machine_builds_the_same_surface(tmp_path, pieces):
    (tmp_path / 'in/0_55.tif').write_text('no raster')
    shutil.copytree(tmp_path / 'in', tmp_path / 'copy')
    main(predict_words(tmp_path, 'in', 'one.gpkg', '--skip-bad', overlap=24))
    words = [predict_words(tmp_path, own, 'out.gpkg', '--skip-bad') for own in ('in', 'copy')]
    with started(on_a_machine, 2, tmp_path, free_port(), words) as job:
        assert job.outcomes() == [(True, 3), (True, 0)]
    one, two = (read_map(tmp_path / name) for name in ('one.gpkg', 'out.gpkg'))
    assert in_pixels(one[0]) == in_pixels(two[0]) and list(one[2]) == list(two[2])


def test_a_journal_of_single_files_keeps_its_tiles_through_more_stops(tmp_path, monkeypatch, log):
    release, steps = Path(freeze.__file__).with_name('0.2.0'), []
    monkeypatch.chdir(tmp_path)
    shutil.copytree(release / 'map.csv.resume', 'map.csv.resume')
    arguments = freeze.spots_job(), release / 'spots.pth', 'map.csv'

    def stop(done, total):
        steps.append(done)
        if len(steps) in (1, 3):
            raise KeyboardInterrupt

    for resume in (False, True):
        with pytest.raises(KeyboardInterrupt):
            freeze.predict(*arguments, resume=resume, progress=stop)
    freeze.predict(*arguments, resume=True, progress=stop)
    assert 'add --resume' in log() and steps[0] < steps[1] < steps[2] == steps[3]
    assert Path('map.csv').read_text() == (release / 'map.csv').read_text()
