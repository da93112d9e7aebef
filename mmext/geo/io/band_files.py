"""The paths of a scene that comes as a file for each band, such as ``T17_{band}.tif``."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import combinations

from .scene_names import BAND, is_url, public_name

Band = int | str

# Sentinel-2's level 2A has a folder for each resolution, and some bands in more than one.
_SENTINEL_2 = re.compile(r'(.*\bR)(10|20|60)(m/[^/]*\{band\}_)\2(m\.\w+)')


def band_scenes(
    pattern: str, bands: Sequence[Band], expand: Callable[[str], list[str]]
) -> list[str]:
    """Each scene that has a file for any of ``bands``, as a path with ``{band}`` in it."""
    if not bands:
        raise ValueError(
            f'{public_name(pattern)} has a file for each band, so it needs their names, as in '
            "bands=('B02', 'B03', 'B04')"
        )
    found = set()
    for band in map(str, bands):
        for path in expand(pattern.replace(BAND, band)):
            found.add(_at_resolution(_with_marker(path, band, pattern), 10))
    return sorted(found)


def _with_marker(path: str, band: str, pattern: str) -> str:
    """The band's name may also be part of the scene's, as 4 is of ``2024_B4.tif``."""
    ending = '*' + re.sub(r'^~|\*\*/', '*', pattern).lower()

    def candidates() -> Iterator[str]:
        places = [match.start() for match in re.finditer(re.escape(band), path)]
        for chosen in combinations(reversed(places), pattern.count(BAND)):
            marked = path
            for place in chosen:
                marked = marked[:place] + BAND + marked[place + len(band) :]
            yield marked

    return max(candidates(), key=lambda marked: fnmatchcase(marked.lower(), ending))


def _at_resolution(path: str, metres: int) -> str:
    match = _SENTINEL_2.fullmatch(path)
    return f'{match[1]}{metres}{match[3]}{metres}{match[4]}' if match else path


def band_file(path: str, band: Band) -> str:
    """The finest that the scene has."""
    files = [_at_resolution(path, metres).replace(BAND, str(band)) for metres in (10, 20, 60)]
    if is_url(path):
        return path.replace(BAND, str(band))
    if file := next(filter(os.path.isfile, files), None):
        return file
    raise FileNotFoundError(
        f'the scene {public_name(path)} lacks the band {band!r}: there is no '
        f'{public_name(files[0])}. Add that file, or leave the band out of bands.'
    )
