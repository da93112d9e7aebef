"""What all pictures of tiles and maps share."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb, to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.structures import BaseDataElement

from mmext.compat.datasets import leaves
from mmext.geo.base_dataset import BaseTileDataset
from mmext.geo.cache.reader import SceneReader
from mmext.geo.io.grid import Window
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import absolute, file_name
from mmext.geo.io.surface import pieces_of
from mmext.geo.writers.output import spare

from .input_files import files_of
from .transforms import RescaleBands

_COLOURS = ('yellow', 'cyan', 'magenta', 'lime', 'orange', 'red', 'dodgerblue', 'white')
_SUFFIXES = ('.png', '.jpg', '.jpeg', '.pdf', '.svg')


def colour(label: int) -> str:
    if label < len(_COLOURS):
        return _COLOURS[label]
    # Steps of the golden ratio never come back to a hue, and keep neighbours far apart.
    saturation, brightness = ((0.5, 1), (1, 0.7), (0.3, 0.8))[label % 3]
    return to_hex(hsv_to_rgb((label * 0.618034 % 1, saturation, brightness)))


def as_picture(pixels: np.ndarray, reader: SceneReader) -> np.ndarray:
    """The first three channels as B, G, R, or the first as grey."""
    if pixels.dtype != np.uint8:
        pixels = RescaleBands()(dict(img=pixels, reader=reader))['img']
    return np.ascontiguousarray(pixels[..., : 3 if pixels.shape[2] >= 3 else 1])


def show(axes: Axes, image: np.ndarray, title: str) -> None:
    """The first three channels as B, G, R, which is how mmdet takes them, or the first as grey."""
    shown = image[..., [2, 1, 0] if image.shape[-1] >= 3 else [0, 0, 0]]
    if shown.dtype != np.uint8:
        low, high = np.nanpercentile(shown, (2, 98))
        shown = np.nan_to_num((shown.clip(low, high) - low) / (high - low or 1))
        title += f' ({image.dtype}, stretched)'
    axes.imshow(shown, extent=(0, image.shape[1], image.shape[0], 0))
    axes.set_title(title, fontsize=9, parse_math=False)
    axes.set_axis_off()


def sample_panels(
    dataset: BaseDataset, most: int, seed: int
) -> tuple[Figure, list[tuple[Axes, BaseDataElement]]]:
    """Shows the images of some packed samples, preferring those with objects."""
    rng = np.random.default_rng(seed)
    candidates = rng.choice(len(dataset), min(len(dataset), 50 * most), False).tolist()
    candidates.sort(key=lambda index: not dataset.get_data_info(index).get('instances'))
    chosen = candidates[:most]
    columns = math.ceil(math.sqrt(len(chosen)))
    rows = math.ceil(len(chosen) / columns)
    figure, panels = Figure((3.4 * columns, 3.5 * rows + 0.4)), []
    readers = readers_of(dataset)
    for number, index in enumerate(chosen, 1):
        packed, axes = dataset[index], figure.add_subplot(rows, columns, number)
        if 'inputs' not in packed:
            raise ValueError("the dataset's pipeline must end in PackDetInputs or PackSegInputs")
        image, sample = packed['inputs'], packed['data_samples']
        if isinstance(image, dict):  # MultiBranch gives a view for each branch that it has.
            branch = next(name for name, view in image.items() if view is not None)
            image, sample = image[branch], sample[branch]
        title = file_name(sample.get('img_path', '')).name
        if 'scene' in sample:
            title = place_of(readers[sample.scene[0]].scene, sample.window)
        show(axes, image.permute(1, 2, 0).numpy(), title)
        panels.append((axes, sample))
    return figure, panels


def metainfo_of(dataset: BaseDataset) -> dict:
    metainfo = dataset.metainfo  # A list, where the parts of a concat differ.
    return metainfo[0] if isinstance(metainfo, list) else metainfo


def readers_of(dataset: BaseDataset) -> dict[int, SceneReader]:
    """By the id that a sample gives its scene."""
    parts = [part for part in leaves(dataset) if isinstance(part, BaseTileDataset)]
    return {part.scene_id(reader): reader for part in parts for reader in part.readers}


def place_of(scene: Scene, window: Window) -> str:
    """The file that shows most of a tile, and where the tile begins in that file's pixels."""
    pieces = pieces_of(scene)
    file, col, row = pieces[pieces.showing(window)]
    return f'{file_name(file.path).name} at {window[0] - col}, {window[1] - row}'


def mostly_overlap(one: Window, other: Window) -> bool:
    """As when the last tile of a row is moved back to the edge."""
    return bool((2 * abs(np.subtract(one[:2], other[:2])) < one[2:]).all())


def class_key(classes: Sequence[str], shown: Iterable[int]) -> dict[str, str]:
    """The colour of each class. If there are many classes, only of those that are ``shown``."""
    labels = range(len(classes)) if len(classes) <= len(_COLOURS) else sorted(set(shown))
    return {str(classes[label]): colour(label) for label in labels}


def check_picture(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise ValueError(f'the picture {path} must be a file that ends in one of {list(_SUFFIXES)}')


def save(
    figure: Figure, key: Mapping[str, str], output: str | os.PathLike, title: str = ''
) -> None:
    columns = max(1, int(figure.get_figwidth() / (0.7 + 0.09 * max(map(len, key), default=0))))
    legend = 0.22 * max(0, math.ceil(len(key) / columns) - 1)  # Inches beyond its first row.
    figure.set_figheight(figure.get_figheight() + legend)
    inch = 1 / figure.get_figheight()
    figure.text(0.5, 1 - 0.1 * inch, title, ha='center', va='top', size=12)
    if key:
        lines = [Line2D([], [], color=edge) for edge in key.values()]
        names = [name.replace('$', r'\$') for name in key]
        figure.legend(lines, names, loc='lower center', ncol=columns, facecolor='silver')
    figure.tight_layout(h_pad=2, rect=(0, (0.4 + legend) * inch, 1, 1 - 0.45 * inch * bool(title)))
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=100)


def keep_out_of_data(config: Config, dataset: BaseDataset, output: str | os.PathLike) -> None:
    for part in (leaf for leaf in leaves(dataset) if isinstance(leaf, BaseTileDataset)):
        keep_out_of(part.scene_paths, Path(output))
    spare([Path(output)], files_of(config))


def keep_out_of(find_scenes: Callable[[], list[str]], path: Path) -> None:
    """A picture among the scenes would be trained on or mapped by the next run."""
    is_new = not path.exists()
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_new:
        path.touch()
    try:
        if os.path.abspath(path) in map(absolute, find_scenes()):
            raise ValueError(
                f'{path} would be taken for one of the scenes: write it to another folder'
            )
    finally:
        if is_new:
            path.unlink()
