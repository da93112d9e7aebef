"""Tries every sample of a config's datasets, and finds those that would fail or mislead."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS, init_default_scope
from mmengine.utils.dl_utils import set_multi_processing
from PIL.JpegImagePlugin import JpegImageFile
from torch.utils.data import DataLoader

from mmext.coco.shared_dataset import unshared
from mmext.core.errors import error_line
from mmext.core.protocols import HasRecords, Samples
from mmext.core.tokens import without_tokens
from mmext.upstream.datasets import leaves, watch_coco_records
from mmext.upstream.patches import Patches
from mmext.upstream.records import explain_empty_datasets
from mmext.upstream.runners import MODES

_CHUNK = 16
_SLACK = 1.0  # Pixels by which a box may reach out of its image, as rounding makes many do.


class Problem(NamedTuple):
    kind: str
    file: str
    evidence: str


class DataCheck:
    """Covers the datasets of training, validation and test, and each sample of them once."""

    def __init__(self, config: Config) -> None:
        explain_empty_datasets()
        init_default_scope(config.get('default_scope') or 'mmdet')
        loaders = (config.get(f'{mode}_dataloader') for mode in MODES)
        options = [unshared(loader['dataset']) for loader in loaders if loader]
        if not options:
            raise ValueError('the config has no dataloader: there is no data to check')
        self._dropped: list[Problem] = []
        with Patches() as patches:
            # CocoDataset leaves the worst boxes out of its records without a word.
            watch_coco_records(patches, lambda *image: self._dropped.extend(box_problems(*image)))
            built = [DATASETS.build(o) for n, o in enumerate(options) if o not in options[:n]]
            self._leaves = [leaf for dataset in built for leaf in leaves(dataset)]
            self._samples = [
                (n, i) for n, leaf in enumerate(self._leaves) for i in range(len(leaf))
            ]

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, place: int) -> list[Problem]:
        leaf, index = self._samples[place]
        return list(_problems_of(self._leaves[leaf], index))

    def run(self, progress: Callable[[int], None]) -> list[Problem]:
        set_multi_processing(distributed=False)  # One thread a worker, as in a job.
        workers = min(len(os.sched_getaffinity(0)), math.ceil(len(self) / _CHUNK))
        problems = list(self._dropped)
        for chunk in DataLoader(self, _CHUNK, num_workers=workers, collate_fn=list):
            problems += [problem for own in chunk for problem in own]
            progress(len(chunk))
        problems = [problem._replace(file=without_tokens(problem.file)) for problem in problems]
        # A scene is one file for many tiles, and two datasets may share a file.
        unique = {(p.kind, p.file, p.evidence * (p.kind != 'unreadable')): p for p in problems}
        return sorted(unique.values(), key=lambda problem: problem.file)


def box_problems(
    file: str, width: float, height: float, boxes: Iterable[Sequence[float]]
) -> Iterator[Problem]:
    for box in boxes:
        left, top, right, bottom = box
        corners = f'({left:g}, {top:g}) to ({right:g}, {bottom:g})'
        if not (right > left and bottom > top):  # Also true of NaN.
            yield Problem('empty_box', file, corners)
        elif max(-left, -top, right - width, bottom - height) > _SLACK:
            yield Problem('outlying_box', file, f'{corners}, in {width:g} x {height:g} pixels')


def _problems_of(leaf: Samples, index: int) -> Iterator[Problem]:
    record: dict = {}
    file = f'sample {index} of {type(leaf).__name__}'
    try:
        if isinstance(leaf, HasRecords):
            record = leaf.get_data_info(index)
            file = str(record.get('img_path', file))
        shape = _loaded_shape(leaf, index)
        _refuse_short_jpeg(file)
    except Exception as error:
        shape = None
        yield Problem('unreadable', file, ' '.join(error_line(error).split()))
    width, height = record.get('width'), record.get('height')
    if width is None or height is None:
        height, width = shape or (math.inf, math.inf)
    elif shape and shape != (height, width):
        evidence = f'it has {shape[1]} x {shape[0]} pixels, and they give {width} x {height}'
        yield Problem('wrong_size', file, evidence)
    boxes = (instance.get('bbox', ()) for instance in record.get('instances', ()))
    yield from box_problems(file, width, height, (box for box in boxes if len(box) == 4))


@lru_cache(maxsize=1)  # A scene's tiles follow one another.
def _refuse_short_jpeg(file: str) -> None:
    """OpenCV makes up the rest of a JPEG that is cut short, without an error."""
    if file.lower().endswith(('.jpg', '.jpeg')) and os.path.isfile(file):
        # Pillow raises SyntaxError for another format under a JPEG's name, which OpenCV has read.
        with suppress(SyntaxError), JpegImageFile(file) as image:
            image.draft(
                None, (1, 1)
            )  # An eighth of the size is the quickest way to the file's end.
            image.load()


def _loaded_shape(leaf: Samples, index: int) -> tuple[int, int] | None:
    """Run the pipeline. Returns the height and width that it has read, if it tells them."""
    if not isinstance(leaf, BaseDataset):
        leaf[index]
        return None
    shapes = []

    def note_shape(results: dict) -> dict:
        shapes.append(results.get('ori_shape'))
        return results

    # After the first step, since a later one may drop the sample or its size.
    steps = leaf.pipeline.transforms
    with Patches() as patches:
        patches.set(leaf.pipeline, 'transforms', [*steps[:1], note_shape, *steps[1:]])
        loaded = leaf.prepare_data(index)  # leaf[index] would put another in a dropped one's place.
    if loaded is None and steps and not shapes:
        raise ValueError(f'{type(steps[0]).__name__} gives nothing for it')
    return (shapes[0][0], shapes[0][1]) if shapes and shapes[0] is not None else None
