"""What a project's scenes are like, and how a model should get their pixels."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import median_low

import numpy as np

from mmext.adapter.input_check import check_values, matching_bands, matching_size, needs_8_bits
from mmext.adapter.trained_imagery import levels_of
from mmext.adapter.transforms import RescaleBands
from mmext.geo.cache.reader import SceneReader
from mmext.geo.io.band_stack import describe_scene
from mmext.geo.io.decode import has_alpha_mask
from mmext.geo.io.encoding import UNSTATED, Encoding, as_option, common_encoding
from mmext.geo.io.find_scenes import describe_all, find_scenes
from mmext.geo.io.geometry import pixel_metres, pixel_sides
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import BAND, public_name
from mmext.geo.io.view import Band, View
from mmext.geo.labels.label_paths import label_patterns
from mmext.geo.labels.raster_matching import without_labels
from mmext.geo.stretch import scene_range

from .earlier_model import EarlierModel

_SAMPLED_SCENES = 16
_PERCENTILES = (0.5, 99.5)
_FILLS = (-9999, -32767, -32768)
_SAME_SIZE = 1.1  # Pixels that differ by less make objects of much the same size.
_SQUARE = 1.07  # A gsd leaves a scene alone whose sides are each within 3% of it.
_MOST_SPAN = 4  # A scene whose range is this many times the median is left out of the stretch.
_RED_GREEN_BLUE = ('red', 'green', 'blue')
# As Sentinel-2 and Landsat 8 number them, or in words.
_NAMED_RED_GREEN_BLUE = re.compile(r'\D*0?4 \D*0?3 \D*0?2|r(ed)? g(reen)? b(lue)?', re.IGNORECASE)


@dataclass
class Imagery:
    scenes: list[Scene]
    bands: list[Band]
    view: View
    is_colour: bool  # The first three bands are blue, green and red.
    stretch: dict | None  # The options of RescaleBands, unless the pixels are uint8.
    notes: list[str]

    @classmethod
    def survey(
        cls, entries: Sequence[str], labels: list[str], bands: list[Band] | None, gsd: float | None
    ) -> 'Imagery':
        if not bands and any(BAND in entry for entry in entries):
            raise ValueError(f'{BAND} needs the names of the bands, as in --bands B04,B03,B02')
        paths = without_labels(find_scenes(entries, bands=bands), label_patterns('', labels))
        spread = np.unique(np.linspace(0, len(paths) - 1, _SAMPLED_SCENES).round()).astype(int)
        notes: list[str] = []

        def describe(view: View) -> list[Scene]:
            return list(describe_all(paths, partial(describe_scene, view=view)))

        if BAND in paths[0]:
            bands = list(bands or ())
            is_red_first = bool(_NAMED_RED_GREEN_BLUE.fullmatch(' '.join(map(str, bands[:3]))))
            is_colour = bool(_NAMED_RED_GREEN_BLUE.fullmatch(' '.join(map(str, bands[:3][::-1]))))
        else:
            colours = [scene.colours for scene in describe(View(bands))]
            bands = bands or _data_bands(paths, colours, notes)
            tags = _common_tags(paths, colours, bands[:3])
            is_red_first, is_colour = tags == _RED_GREEN_BLUE, tags == _RED_GREEN_BLUE[::-1]
        if is_red_first:  # mmdet's transforms and pictures take the first channel for blue.
            bands = [*bands[:3][::-1], *bands[3:]]
        scenes = describe(View(bands))
        view = View(bands, gsd=gsd or _one_resolution(scenes, notes))
        if (view := view._replace(scale_offset=_one_encoding(scenes, notes))) != View(bands):
            scenes = describe(view)
        stretch = _stretch(scenes, [scenes[number] for number in spread], notes)
        return cls(scenes, bands, view, is_colour or is_red_first, stretch, notes)

    @classmethod
    def like(
        cls,
        earlier: EarlierModel,
        entries: Sequence[str],
        labels: list[str],
        bands: list[Band] | None,
        gsd: float | None,
    ) -> 'Imagery':
        """The scenes as that model got its own. ``bands`` and ``gsd`` override the model's."""
        trained, view, notes = earlier.imagery, View.among(earlier.file.dataset), list[str]()
        given, view = (
            bool(bands),
            view._replace(bands=[*(bands or view.bands or trained.bands)] or None),
        )
        paths = without_labels(find_scenes(entries, bands=view.bands), label_patterns('', labels))
        if gsd:
            view = view._replace(gsd=gsd, resolution=None)
        if view.scale_offset is None and trained.encoding != UNSTATED:
            view = view._replace(scale_offset=trained.encoding)
        reordered, warning = matching_bands(describe_scene(paths[0], view), trained, given)
        view = view._replace(bands=[*reordered] or view.bands)
        notes += [f'{public_name(paths[0])} {warning.text}.'] if warning else []
        scenes = list(describe_all(paths, partial(describe_scene, view=view)))
        if not (view.gsd or view.resolution) and any(matching_size(s, trained)[0] for s in scenes):
            view = view._replace(gsd=float(f'{np.exp(np.log(trained.metres).mean()):.3g}'))
            scenes = list(describe_all(paths, partial(describe_scene, view=view)))
            notes.append(f'The scenes are resampled to the {view.gsd:g} m of --from.')
        stretch = RescaleBands(**earlier.stretch) if earlier.stretch else None
        for scene in scenes:
            if (other := matching_bands(scene, trained, given)[0]) and other != list(scene.bands):
                raise ValueError(
                    f'{scene.name} has its colours in another order than {scenes[0].name}: give '
                    'them one order, as with gdal_translate -b'
                )
            if needs_8_bits(scene, trained, stretch):
                raise ValueError(
                    f'{scene.name} is {scene.dtype}, and --from was trained on uint8: convert it, '
                    'as with gdal_translate -ot Byte -scale, or leave out --from'
                )
        for scene in scenes[:: len(scenes) // _SAMPLED_SCENES + 1]:
            check_values(scene, levels_of(scene), trained, stretch)
        is_colour = tuple(trained.colours[::-1]) == _RED_GREEN_BLUE
        return cls(
            scenes, list(view.bands or scenes[0].bands), view, is_colour, earlier.stretch, notes
        )

    @property
    def has_square_pixels(self) -> bool:
        sides = (pixel_sides(scene.grid) for scene in self.scenes if scene.grid.crs)
        return all(max(pair) <= _SQUARE * min(pair) for pair in sides)

    @property
    def channels(self) -> int:
        return self.scenes[0].channels

    @cached_property
    def metres(self) -> list[float]:
        """The side of each scene's pixels. Empty unless all have a CRS."""
        placed = all(scene.grid.crs for scene in self.scenes)
        return [pixel_metres(scene.grid) for scene in self.scenes] if placed else []

    @property
    def facts(self) -> dict[str, str]:
        """For the user."""
        sizes = Counter((scene.grid.width, scene.grid.height) for scene in self.scenes)
        (width, height), *_ = sizes.most_common(1)[0]
        types = ' and '.join(sorted({str(scene.dtype) for scene in self.scenes}))
        metres = sorted(set(self.metres))
        span = ' to '.join(f'{side:g}' for side in dict.fromkeys(metres[:1] + metres[-1:]))
        often, order = (
            'most often ' * (len(sizes) > 1),
            ' (blue, green, red first)' * self.is_colour,
        )
        ranges = (self.stretch or {}).get('in_range', ())
        each = ', and stretched scene by scene' * bool(self.stretch)
        return {
            'Scenes': f'{len(self.scenes):,}, {often}of {width:,} x {height:,} px',
            'Bands': f'{", ".join(map(str, self.bands))}{order}; {types}',
            'Range': ', '.join(f'{low:g} to {high:g}' for low, high in ranges)
            or 'as stored' + each,
            'Resolution': f'{span} m a pixel'
            if metres
            else 'unknown, as not all scenes have a CRS',
        }


def _common_tags(paths: list[str], colours: list[tuple], bands: list[Band]) -> tuple:
    """The colour tags of these bands, in the scenes that tag them. Those scenes must agree."""
    stated = {
        tags: path
        for path, of_scene in zip(paths, colours, strict=True)
        if set(tags := tuple(of_scene[int(band) - 1] for band in bands)) <= set(_RED_GREEN_BLUE)
    }
    if len(stated) > 1:
        one, other, *_ = (
            f'{public_name(path)} has {", ".join(tags)}' for tags, path in stated.items()
        )
        raise ValueError(f'{one}, but {other}: give them one order, as with gdal_translate -b')
    return next(iter(stated), ())


def _data_bands(paths: list[str], colours: list[tuple], notes: list[str]) -> list[Band]:
    """All but a true alpha band. Near-infrared is often tagged as alpha, so the pixels decide."""
    if len(counts := Counter(map(len, colours))) > 1 and not all(
        'alpha' in tags[min(counts) :] for tags in colours if len(tags) > min(counts)
    ):
        raise ValueError(
            f'{public_name(paths[list(map(len, colours)).index(min(counts))])} has {min(counts)} '
            f'bands, and another scene {max(counts)}: leave it out, or choose those that all have '
            'with --bands'
        )
    bands: list[Band] = []
    for band in range(1, min(counts) + 1):
        tagged = [p for p, tags in zip(paths, colours, strict=True) if tags[band - 1] == 'alpha']
        if tagged and all(
            has_alpha_mask(describe_scene(path, View([band]))) for path in tagged[:_SAMPLED_SCENES]
        ):
            notes.append(f'Band {band} only marks which pixels are empty, and is left out.')
            continue
        if tagged:
            notes.append(f'Band {band} is tagged as alpha, but holds an image, so it is used.')
        bands.append(band)
    return bands


def _one_resolution(scenes: list[Scene], notes: list[str]) -> float | None:
    """The median pixel size in metres, or None if the scenes need no resampling."""
    metres = sorted(pixel_metres(scene.grid) for scene in scenes if scene.grid.crs)
    if len(metres) < len(scenes) or metres[-1] <= _SAME_SIZE * metres[0]:
        return None
    notes.append(
        f'The scenes have pixels of {metres[0]:g} to {metres[-1]:g} m, and are all resampled to '
        f'{(usual := median_low(metres)):g} m. For another size, give --resolution METRES.'
    )
    return usual


def _one_encoding(scenes: list[Scene], notes: list[str]) -> Encoding | None:
    common = common_encoding({scene.encoding: scene.name for scene in scenes})
    unstated = [scene for scene in scenes if scene.encoding == UNSTATED]
    if any(scene.dtype.kind == 'f' for scene in unstated) and len(unstated) < len(scenes):
        common = UNSTATED  # Floats without a scale hold the values themselves.
    if common:
        also = ' Those that state none are taken to have that.' * bool(unstated)
        notes.append(
            'The scenes store their values with unlike scales or offsets, and are all brought to '
            f'{as_option(common)}.{also}'
        )
    return common


def _stretch(scenes: list[Scene], sampled: list[Scene], notes: list[str]) -> dict | None:
    types = {scene.dtype for scene in scenes}
    if types == {np.dtype(np.uint8)}:
        return None
    if len(types) > 1 and all(scene.conversion is None for scene in scenes):
        return dict(percentiles=_PERCENTILES)  # No one range suits them all.
    ranges = np.array([scene_range(SceneReader(scene), _PERCENTILES) for scene in sampled])
    for scene, (low, high) in zip(sampled, ranges, strict=True):
        if fill := [end for end in (low.min(), high.max()) if end in _FILLS or abs(end) > 1e30]:
            raise ValueError(
                f'{scene.name} has many pixels of {fill[0]:g}, which looks like nodata, but is not '
                f'tagged so. Tag it, as with gdal_edit -a_nodata {fill[0]:.9g}.'
            )
    spans = (ranges[:, 1] - ranges[:, 0]).max(axis=1)
    if spans.any():  # A blank scene has no range, and an outlier would flatten all others.
        is_odd = spans > _MOST_SPAN * np.median(spans[spans > 0])
        ranges = ranges[(spans > 0) & ~is_odd]
        notes += [
            f'{sampled[number].name} has a far wider range than the other scenes, '
            'and will be clipped.'
            for number in np.flatnonzero(is_odd)
        ]
    pairs = []
    for low, high in zip(ranges[:, 0].min(axis=0), ranges[:, 1].max(axis=0), strict=True):
        high = high if high > low else low + 1
        digits = 2 - int(np.floor(np.log10(high - low)))
        pairs.append(
            tuple(round(float(end), digits) if digits > 0 else round(end) for end in (low, high))
        )
    return dict(in_range=pairs)
