"""From a dataset's ``cache`` option to the job's one cache."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from mmext.core.log import get_logger
from mmext.core.options import whole_number
from mmext.core.processes import host_memory
from mmext.core.sizes import format_size, parse_size
from mmext.geo.io.scene import Scene

from .blocks import SMALLEST, BlockCache, attach, attached
from .cache_file import job_file

# The decoded bytes of each scene that the job has brought to a cache.
_demand: WeakKeyDictionary[BlockCache, dict[int, int]] = WeakKeyDictionary()


@dataclass(frozen=True)
class CacheConfig:
    size: int
    dir: Path
    max_open_files: int
    given: dict
    by_launcher: bool = False  # See ``job_file``.

    @classmethod
    def parse(cls, options: Mapping | None) -> 'CacheConfig':
        defaults = dict(size='25%', dir='/dev/shm', max_open_files=64)
        if not isinstance(options, Mapping | None) or set(options or ()) - set(defaults):
            raise ValueError(
                f'cache={options!r} must be a dict with keys among {list(defaults)}, '
                "as in cache=dict(size='4GiB')"
            )
        given = {key: value for key, value in (options or {}).items() if value is not None}
        values = defaults | given
        size = parse_size(values['size'], 'cache.size', percent_of=host_memory().limit)
        if 0 < size < SMALLEST:
            raise ValueError(
                f'cache.size={values["size"]!r} is only {size} bytes: '
                "give a unit, as in '4GiB', or 0 to turn the cache off"
            )
        if not isinstance(values['dir'], str | os.PathLike):
            raise ValueError(f'cache.dir={values["dir"]!r} must be the path of a folder')
        max_open_files = whole_number(values['max_open_files'], 'cache.max_open_files')
        return cls(size, Path(str(values['dir'])).expanduser().absolute(), max_open_files, given)

    def open(self, scenes: Sequence[Scene]) -> BlockCache | None:
        """The job's cache, after checking that its disk has space for these scenes."""
        if cache := self.attach():
            check_room(cache, {scene.version: scene.decoded_bytes for scene in scenes})
        return cache

    def attach(self) -> BlockCache | None:
        """The job's cache. The first dataset's settings win."""
        if self.size == 0:
            return None
        cache = next(iter(attached.values()), None) or self._create()
        other_size = 'size' in self.given and not 0 <= self.size - cache.size < SMALLEST
        if other_size or ('dir' in self.given and self.dir != cache.path.parent):
            get_logger().warning(
                f'cache={self.given} is not applied: a job has one cache, and the first dataset '
                f'made it {format_size(cache.size)} in {cache.path.parent}'
            )
        return cache

    def _create(self) -> BlockCache:
        try:
            return attach(job_file(self.dir, self.by_launcher), self.size)
        except (OSError, OverflowError) as error:
            raise OSError(
                f'a cache of cache.size={format_size(self.size)} cannot be made in {self.dir} '
                f'({error}): lower cache.size, or set cache.dir to a folder of yours with that room'
            ) from error


def check_room(cache: BlockCache, decoded_bytes: dict[int, int]) -> None:
    """Raises if the cache's disk would fill up. ``decoded_bytes`` is keyed by scene version."""
    if sum(_demand.get(cache, {}).values()) >= cache.size:  # All of it is known to fit.
        return
    demand = _demand.get(cache, {}) | decoded_bytes
    needed = min(cache.size, sum(demand.values()))
    space = shutil.disk_usage(cache.path.parent).free + cache.path.stat().st_blocks * 512
    if needed > space:
        raise OSError(
            f'the cache needs {format_size(needed)}, but {cache.path.parent} has only '
            f'{format_size(space)} free: enlarge it (docker run --shm-size), lower cache.size, '
            'or set cache.dir to a folder on a local disk'
        )
    _demand[cache] = demand
