"""Finds, before the first step, labels that would teach a job nothing, or would end it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat

from mmengine.evaluator import BaseMetric
from torch import nn
from torch.utils.data import ConcatDataset

from mmext.compat.classes import loaded_classes
from mmext.compat.coco_metric import read_truth, score_by_name
from mmext.compat.datasets import leaves
from mmext.compat.heads import check_num_classes, class_counts, class_lists
from mmext.compat.pipelines import all_transforms
from mmext.compat.runners import Mode
from mmext.core.errors import WrongNumClasses
from mmext.core.protocols import HasRecords, Samples

from .checked_dataset import LabelCounts, label_counts_of
from .mending import list_by_name, mend_for_scoring

_SAMPLED_IMAGES = 200


def label_problems(
    model: nn.Module | None, datasets: Mapping[Mode, Samples], most_bad_samples: int = 0
) -> Iterator[str]:
    parts = {mode: list(leaves(dataset)) for mode, dataset in datasets.items()}
    for mode, of_mode in parts.items():
        counted = [labels for leaf in of_mode if (labels := label_counts_of(leaf))]
        yield from (text for labels in counted for text in _misspelt(labels))
        if sum(labels.is_counted for labels in counted) == len(of_mode):
            yield from _no_usable_labels(counted, mode)
        for leaf in of_mode:
            yield from _without_outlines(leaf, most_bad_samples if mode == 'train' else 0)
        if model and counted:
            try:  # A metric has no category for a spare output.
                check_num_classes(model, class_lists(of_mode), allows_spare=mode == 'train')
            except WrongNumClasses as error:
                yield str(error)
    yield from _numbered_in_two_ways([leaf for of_mode in parts.values() for leaf in of_mode])
    if model is None or class_counts(model):  # A model that takes text gets each sample's names.
        yield from _in_two_orders(parts)


def _normalised(name: object) -> str:
    return re.sub(r'[\W_]|s$', '', str(name).casefold().strip())


def _misspelt(labels: LabelCounts) -> Iterator[str]:
    others = {_normalised(name): name for name in labels.others}
    for name in labels.absent:
        if (meant := others.get(_normalised(name))) is not None:
            yield (
                f'{labels.file} has no category {name!r}, and its {labels.others[meant]:,} labels '
                f'of {meant!r} would be background: spell it alike in the file and in the '
                f"metainfo's classes"
            )


def _no_usable_labels(counted: Sequence[LabelCounts], mode: str) -> Iterator[str]:
    counts = sum((labels.counts for labels in counted), Counter())
    crowds = sum((labels.crowds for labels in counted), Counter())
    fullest = max(counted, key=lambda labels: labels.total)
    only_crowds = [name for name in crowds if not counts[name]] if mode == 'train' else []
    if only_crowds or crowds.total() > counts.total():
        file = max(counted, key=lambda labels: labels.crowds.total()).file
        which = f'all labels of {only_crowds[:5]}' if only_crowds else 'most labels'
        yield (
            f'{which} in {file} are crowds, which are neither learned nor scored. CVAT exports '
            f'brush masks so. If they are single objects, replace "iscrowd": 1 with "iscrowd": 0 '
            f'in that file'
        )
    elif not counts and (mode == 'train' or fullest.total):  # A test set may have no labels.
        remedy = 'correct the file, or give another as ann_file'
        if fullest.others:
            names = tuple(name for name, _ in fullest.others.most_common(20))
            remedy = f'write metainfo=dict(classes={names}) in the dataset'
        yield f"{mode}_dataloader's dataset has no usable label: {remedy}. {fullest}"


def _without_outlines(leaf: Samples, allowed: int) -> Iterator[str]:
    transforms = all_transforms(getattr(leaf, 'pipeline', None))
    needs_masks = any(getattr(transform, 'with_mask', False) for transform in transforms)
    if needs_masks and (labels := label_counts_of(leaf)) and labels.without_outline > allowed:
        yield (
            f'{labels.without_outline:,} labels of {labels.file} have no segmentation, and the '
            'pipeline has with_mask=True: add their outlines, or train a model of boxes'
        )


def _numbered_in_two_ways(parts: Sequence[Samples]) -> Iterator[str]:
    """A subclass that reads its file by itself numbers the classes in that file's order."""
    others = [
        leaf for leaf in parts if getattr(leaf, 'cat_ids', None) and not label_counts_of(leaf)
    ]
    for labels in filter(None, map(label_counts_of, parts)) if others else ():
        yield from _needs_file_order(others[0], labels)


def _needs_file_order(reader: Samples | BaseMetric, labels: LabelCounts) -> Iterator[str]:
    if labels.file_order != labels.classes:
        yield (
            f'{type(reader).__name__} numbers the classes as its file lists them, and '
            f"{labels.file} has another order than the metainfo's: write "
            f'metainfo=dict(classes={tuple(labels.file_order)}) in each dataset'
        )


def _in_two_orders(parts: Mapping[Mode, list[Samples]]) -> Iterator[str]:
    named = [
        (mode, tuple(metainfo['classes']))
        for mode, of_mode in parts.items()
        for leaf in of_mode
        if isinstance(metainfo := getattr(leaf, 'metainfo', None), Mapping)
        and isinstance(metainfo.get('classes'), list | tuple)
    ]
    for mode, classes in named[1:]:
        first_mode, first = named[0]
        if classes != first and Counter(map(str, classes)) == Counter(map(str, first)):
            yield (
                f'a dataset of {mode}_dataloader has the classes {classes}, and one of '
                f'{first_mode}_dataloader has them in another order: write '
                f'metainfo=dict(classes={first}) in both'
            )


def fit_metrics(
    metrics: Sequence[BaseMetric], dataset: Samples, mode: str, one_for_each: bool
) -> Iterator[str]:
    """Makes each ``CocoMetric`` read its file as the dataset did. Yields the problems that remain.

    Args:
        one_for_each: Each part of a concat has its own metric, as in ``MultiDatasetsEvaluator``.
    """
    scored = (
        dataset.datasets if one_for_each and isinstance(dataset, ConcatDataset) else repeat(dataset)
    )
    for metric, part in zip(metrics, scored, strict=False):
        parts = list(leaves(part))
        is_coco = isinstance(metric, loaded_classes('mmdet.evaluation.CocoMetric'))
        if not (all(map(label_counts_of, parts)) and (labels := label_counts_of(parts[0]))):
            continue
        if is_coco:
            yield from _fit(metric, parts, labels, f'{mode}_evaluator')
        elif hasattr(metric, 'cat_ids'):
            yield from _needs_file_order(metric, labels)


def _fit(
    metric: BaseMetric, parts: Sequence[Samples], labels: LabelCounts, name: str
) -> Iterator[str]:
    if (content := read_truth(metric)) is None:
        return
    if (image := _unlisted_image(parts, content)) is not None:
        yield (
            f"{name}'s ann_file does not list the image {image!r}: "
            f'write ann_file={labels.file!r} there'
        )
    content.setdefault('categories', [])
    list_by_name(content, labels.classes)
    mend_for_scoring(content)
    classes = set(labels.classes)
    wanted = [one['id'] for one in content['categories'] if one['name'] in classes]
    score_by_name(metric, wanted)
    if 'segm' in vars(metric)['metrics'] and not vars(metric)['format_only']:
        without = (one for one in content['annotations'] if not one.get('segmentation'))
        if bare := next((one for one in without if one['category_id'] in wanted), None):
            yield (
                f'a label of the image {bare["image_id"]!r} has no segmentation in {labels.file}: '
                f"add it, or take 'segm' out of {name}'s metric"
            )


def _unlisted_image(parts: Sequence[Samples], content: dict) -> int | str | None:
    listed = {image['id'] for image in content.get('images', ())}
    ids = (
        leaf.get_data_info(index).get('img_id')
        for leaf in parts
        if isinstance(leaf, HasRecords)
        for index in range(0, len(leaf), len(leaf) // _SAMPLED_IMAGES + 1)
    )
    return next((image for image in ids if image not in listed), None)
