"""A packed sample at another size."""

import copy
from collections.abc import Iterator

import torch
from mmengine.structures import BaseDataElement, InstanceData, PixelData

from .forecast import Load


def views(packed: dict) -> Iterator[tuple[torch.Tensor, BaseDataElement]]:
    """Yields the image and its labels. A semi-supervised pipeline has a pair for each branch."""
    images, samples = packed.get('inputs'), packed.get('data_samples')
    pairs = [(images, samples)]
    if isinstance(images, dict) and isinstance(samples, dict):
        pairs = [(image, samples[branch]) for branch, image in images.items() if image is not None]
    for image, sample in pairs:
        if not (isinstance(image, torch.Tensor) and isinstance(sample, BaseDataElement)):
            raise ValueError(
                "mmext check needs the dataset's pipeline to end in PackDetInputs or PackSegInputs"
            )
        yield image, sample


def resized(packed: dict, load: Load) -> dict:
    images, samples = packed['inputs'], packed['data_samples']
    if images is None:
        return packed
    if isinstance(images, dict):
        branches = {
            name: resized(dict(inputs=images[name], data_samples=samples[name]), load)
            for name in images
        }
        return {key: {name: branches[name][key] for name in branches} for key in packed}
    sample = copy.deepcopy(samples)
    height, width = load.shape
    factors = (width / images.shape[-1], height / images.shape[-2])
    sample.set_metainfo(
        dict(
            img_shape=load.shape,
            ori_shape=load.original,
            scale_factor=(width / load.original[1], height / load.original[0]),
        )
    )
    for name in ('gt_instances', 'ignored_instances', 'proposals'):
        if name in sample:
            _resize_instances(sample.get(name), factors, load.shape)
    if 'gt_sem_seg' in sample:
        maps = sample.gt_sem_seg.items()  # mmdet and mmseg each have their name for it.
        sample.gt_sem_seg = PixelData(**{key: _resample(value, load.shape) for key, value in maps})
    return dict(inputs=_resample(images, load.shape), data_samples=sample)


def _resample(image: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    rows, cols = (
        torch.arange(new) * old // new for new, old in zip(shape, image.shape[-2:], strict=True)
    )
    return image[:, rows[:, None], cols]


def _resize_instances(
    instances: InstanceData, factors: tuple[float, float], shape: tuple[int, int]
) -> None:
    if 'bboxes' in instances:
        boxes = instances.bboxes
        (boxes if torch.is_tensor(boxes) else boxes.tensor)[:, :4] *= torch.tensor(factors * 2)
    if 'masks' in instances:
        instances.masks = instances.masks.resize(shape)
