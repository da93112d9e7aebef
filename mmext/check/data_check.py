"""Tries every sample of a config's datasets, and finds those that would fail or mislead."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.evaluator import Evaluator
from mmengine.registry import DATASETS, init_default_scope
from mmengine.utils.dl_utils import set_multi_processing
from torch.utils.data import DataLoader

from mmext.compat.datasets import explaining_empty_datasets, leaves, watch_coco_records
from mmext.compat.patches import Patches
from mmext.compat.runners import MODES, Mode
from mmext.core.errors import error_line
from mmext.core.protocols import HasRecords, Samples
from mmext.core.tokens import without_tokens
from mmext.data.bad_images import WrongSize, refusing_bad_images
from mmext.data.coco.checked_dataset import checking_labels, label_count_lines, label_counts_of
from mmext.data.coco.label_checks import fit_metrics, label_problems
from mmext.data.shared.shared_dataset import unshared
from mmext.engine.models import build_model, model_options

_CHUNK = 16
_SLACK = 1.0  # Pixels by which a box may reach out of its image, as rounding makes many do.


class Problem(NamedTuple):
    kind: str
    file: str
    evidence: str


class DataCheck:
    """Covers the datasets of training, validation and test, and each sample of them once."""

    def __init__(self, config: Config) -> None:
        init_default_scope(config.get('default_scope') or 'mmdet')
        loaders = {mode: config.get(f'{mode}_dataloader') for mode in MODES}
        options = {mode: unshared(cfg.get('dataset') or {}) for mode, cfg in loaders.items() if cfg}
        if not options:
            raise ValueError('the config has no dataloader: there is no data to check')
        self._found: list[Problem] = []
        datasets = self._build(options)
        distinct = {id(dataset): dataset for dataset in datasets.values()}.values()
        self._leaves = [leaf for dataset in distinct for leaf in leaves(dataset)]
        self._samples = [(n, i) for n, leaf in enumerate(self._leaves) for i in range(len(leaf))]
        self.counts = label_count_lines(self._leaves)
        refusals = dict.fromkeys(_refusals(config, datasets))
        self._found += [Problem('labels', config.filename or 'the config', r) for r in refusals]

    def _build(self, options: Mapping[Mode, Mapping]) -> dict[Mode, Samples]:
        datasets: dict[Mode, Samples] = {}
        with Patches() as patches:
            # CocoDataset leaves the worst boxes out of its records without a word.
            watch_coco_records(patches, lambda *image: self._found.extend(box_problems(*image)))
            patches.enter_context(checking_labels())
            for mode, config in options.items():
                identical = (built for other, built in datasets.items() if options[other] == config)
                try:
                    with explaining_empty_datasets():
                        dataset = next(identical, None) or DATASETS.build(config)
                        len(dataset)  # It may be lazy.
                    datasets[mode] = dataset
                except Exception as error:
                    self._found.append(_unreadable(f'{mode}_dataloader', error))
        return datasets

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, place: int) -> list[Problem]:
        leaf, index = self._samples[place]
        return list(_problems_of(self._leaves[leaf], index))

    def run(self, progress: Callable[[int], None]) -> list[Problem]:
        set_multi_processing(distributed=False)  # One thread a worker, as in a job.
        workers = min(len(os.sched_getaffinity(0)), math.ceil(len(self) / _CHUNK))
        problems = list(self._found)
        for chunk in DataLoader(self, _CHUNK, num_workers=workers, collate_fn=list):
            problems += [problem for found in chunk for problem in found]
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


def _refusals(config: Config, datasets: Mapping[Mode, Samples]) -> Iterator[str]:
    """What ``ResilientRunner`` would refuse as it starts."""
    try:
        model = build_model(model_options(config)) if config.get('model') else None
        yield from label_problems(model, datasets)
        for mode, dataset in datasets.items():
            given = config.get(f'{mode}_evaluator') or []
            listed = given.get('metrics', [given]) if isinstance(given, Mapping) else given
            if listed and all(map(label_counts_of, leaves(dataset))):
                yield from fit_metrics(
                    Evaluator(listed).metrics, dataset, mode, 'dataset_prefixes' in given
                )
    except Exception as error:
        yield f'its model or a metric cannot be built: {" ".join(error_line(error).split())}'


def _unreadable(file: str, error: Exception) -> Problem:
    file = getattr(error, 'scene_name', None) or file  # A tile may span several files.
    return Problem('unreadable', file, ' '.join(error_line(error).split()))


def _problems_of(leaf: Samples, index: int) -> Iterator[Problem]:
    record: dict = {}
    file = f'sample {index} of {type(leaf).__name__}'
    shape = None
    try:
        if isinstance(leaf, HasRecords):
            record = leaf.get_data_info(index)
            file = str(record.get('img_path', file))
        with refusing_bad_images():
            shape = _loaded_shape(leaf, index)
    except WrongSize as error:
        yield Problem('wrong_size', file, str(error))
    except Exception as error:
        yield _unreadable(file, error)
    width, height = record.get('width'), record.get('height')
    if width is None or height is None:
        height, width = shape or (math.inf, math.inf)
    elif shape and shape != (height, width):  # A transform other than mmcv's has loaded it.
        yield Problem('wrong_size', file, str(WrongSize(shape, width, height)))
    boxes = (instance.get('bbox', ()) for instance in record.get('instances', ()))
    yield from box_problems(file, width, height, (box for box in boxes if len(box) == 4))


def _loaded_shape(leaf: Samples, index: int) -> tuple[int, int] | None:
    """Run the pipeline. Returns the height and width that it has read, if it tells them."""
    if not isinstance(leaf, BaseDataset):
        leaf[index]
        return None
    shapes = []

    def note_shape(results: dict) -> dict:
        shapes.append(results.get('ori_shape'))
        return results

    # After the first transform, since a later transform may drop the sample or its size.
    transforms = leaf.pipeline.transforms
    with Patches() as patches:
        patches.set(leaf.pipeline, 'transforms', [*transforms[:1], note_shape, *transforms[1:]])
        loaded = leaf.prepare_data(index)  # leaf[index] would replace a dropped sample.
    if loaded is None and transforms and not shapes:
        raise ValueError(f'{type(transforms[0]).__name__} gives nothing for it')
    return (shapes[0][0], shapes[0][1]) if shapes and shapes[0] is not None else None
