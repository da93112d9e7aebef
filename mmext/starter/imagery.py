"""What a project's scenes are like, and how a model should get their pixels."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from rasterio.enums import ColorInterp

from mmext.raster.cache.reader import SceneReader
from mmext.raster.scenes.band_files import Band
from mmext.raster.scenes.ground import pixel_metres
from mmext.raster.scenes.handles import with_raster
from mmext.raster.scenes.names import BAND
from mmext.raster.scenes.paths import find_scenes
from mmext.raster.scenes.scene import Scene
from mmext.raster.scenes.stack import describe_scene
from mmext.raster.scenes.survey import describe_all
from mmext.raster.stretch import scene_range

_SAMPLED_SCENES = 16
_PERCENTILES = (0.5, 99.5)
_RED_GREEN_BLUE = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
# As Sentinel-2 and Landsat 8 number them, or in words.
_NAMED_RED_GREEN_BLUE = re.compile(r'\D*0?4 \D*0?3 \D*0?2|r(ed)? g(reen)? b(lue)?', re.IGNORECASE)


@dataclass
class Imagery:
    scenes: list[Scene]
    bands: list[Band]
    is_colour: bool  # The first three bands are blue, green and red.
    stretch: dict | None  # The options of RescaleBands, unless the pixels are uint8.
    notes: list[str]

    @classmethod
    def survey(cls, entries: Sequence[str], bands: list[Band] | None) -> 'Imagery':
        paths = find_scenes(entries, bands=bands)
        spread = np.unique(np.linspace(0, len(paths) - 1, _SAMPLED_SCENES).round()).astype(int)
        notes: list[str] = []
        if BAND in paths[0]:
            bands = list(bands or ())
            is_red_first = bool(_NAMED_RED_GREEN_BLUE.fullmatch(' '.join(map(str, bands[:3]))))
            is_colour = bool(_NAMED_RED_GREEN_BLUE.fullmatch(' '.join(map(str, bands[:3][::-1]))))
        else:
            colours = [_colours(describe_scene(paths[number], bands)) for number in spread]
            bands = bands or _data_bands([paths[number] for number in spread], colours, notes)
            tags = tuple(colours[0][int(band) - 1] for band in bands[:3])
            is_red_first, is_colour = tags == _RED_GREEN_BLUE, tags == _RED_GREEN_BLUE[::-1]
        if is_red_first:  # mmdet's transforms and pictures take the first channel for blue.
            bands = [*bands[:3][::-1], *bands[3:]]
        scenes = list(describe_all(paths, partial(describe_scene, bands=bands)))
        stretch = _stretch(scenes, [scenes[number] for number in spread])
        return cls(scenes, bands, is_colour or is_red_first, stretch, notes)

    @property
    def channels(self) -> int:
        return self.scenes[0].channels

    @property
    def metres(self) -> list[float]:
        """The side of each scene's pixels. Empty unless all have a CRS."""
        placed = all(scene.grid.crs for scene in self.scenes)
        return [pixel_metres(scene.grid) for scene in self.scenes] if placed else []


def _colours(scene: Scene) -> tuple[ColorInterp, ...]:
    if scene.palette is not None:
        return _RED_GREEN_BLUE
    return with_raster(scene.source, lambda raster: tuple(raster.colorinterp))


def _data_bands(paths: list[str], colours: list[tuple], notes: list[str]) -> list[Band]:
    """All but a true alpha band. Near-infrared is often tagged as alpha, so the pixels decide."""
    if len(counts := Counter(map(len, colours))) > 1 and not all(
        ColorInterp.alpha in own[min(counts) :] for own in colours if len(own) > min(counts)
    ):
        raise ValueError(
            f'the scenes have {" and ".join(map(str, sorted(counts)))} bands: choose those that '
            'all have, as in --bands 1,2,3'
        )
    bands: list[Band] = []
    for band in range(1, min(counts) + 1):
        tagged = [
            path
            for path, own in zip(paths, colours, strict=True)
            if own[band - 1] == ColorInterp.alpha
        ]
        if tagged and all(_is_mask(describe_scene(path, [band])) for path in tagged):
            notes.append(f'Band {band} only marks which pixels are empty, and is left out.')
            continue
        if tagged:
            notes.append(f'Band {band} is tagged as alpha, but holds an image, so it is used.')
        bands.append(band)
    return bands


def _is_mask(scene: Scene) -> bool:
    low, high = scene_range(SceneReader(scene), (2, 98))[:, 0]
    return scene_range(SceneReader(scene), (49, 51))[0, 0] in (low, high)


def _stretch(scenes: list[Scene], sampled: list[Scene]) -> dict | None:
    types = {scene.dtype for scene in scenes}
    if types == {np.dtype(np.uint8)}:
        return None
    if len(types) > 1:  # No one range suits them all.
        return dict(percentiles=_PERCENTILES)
    ranges = np.array([scene_range(SceneReader(scene), _PERCENTILES) for scene in sampled])
    pairs = []
    for low, high in zip(ranges[:, 0].min(axis=0), ranges[:, 1].max(axis=0), strict=True):
        high = high if high > low else low + 1
        digits = 2 - int(np.floor(np.log10(high - low)))
        pairs.append(
            tuple(round(float(end), digits) if digits > 0 else round(end) for end in (low, high))
        )
    return dict(in_range=pairs)
