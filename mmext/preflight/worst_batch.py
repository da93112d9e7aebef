"""Finds the batch that takes most memory, and makes stand-ins for it at other sizes."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from mmengine.structures import InstanceData, PixelData
from torch.utils.data import DataLoader

from mmext.core.protocols import HasRecords, Samples
from mmext.upstream.classes import loaded_classes
from mmext.upstream.datasets import gather, image_sizes, leaves, sample_sources

from .forecast import Load

# Draws of each candidate through a pipeline that resizes at random, and through one that does not.
_DRAWS, _DRAWS_IF_CONSTANT = 16, 4
# Counting boxes reads whole records, so past this many an even sample of them stands for all.
_MOST_RECORDS = 200_000


@dataclass(frozen=True)
class WorstBatch:
    """An upper bound: every image is as large as the largest, and as crowded as the most crowded."""

    load: Load
    largest_file: str
    crowded: dict  # A packed sample.

    @property
    def boxes(self) -> int:
        return _boxes(self.crowded)

    @property
    def input_bytes(self) -> int:
        """What one batch takes in host memory."""
        image = self.crowded['inputs']
        masks = self.crowded['data_samples'].get('gt_instances', {}).get('masks')
        bitmap_masks = loaded_classes('mmdet.structures.mask.BitmapMasks')
        bitmaps = self.boxes if isinstance(masks, bitmap_masks) else 0
        per_pixel = len(image) * image.element_size() + bitmaps
        return self.load.batch * self.load.shape[0] * self.load.shape[1] * per_pixel

    def stand_in(self, load: Load) -> dict:
        image, sample = self.crowded['inputs'], copy.copy(self.crowded['data_samples'])
        height, width = load.shape
        factors = (width / image.shape[-1], height / image.shape[-2])
        sample.set_metainfo(
            dict(
                img_shape=load.shape,
                ori_shape=load.original,
                scale_factor=(width / load.original[1], height / load.original[0]),
            )
        )
        for name in ('gt_instances', 'ignored_instances', 'proposals'):
            if name in sample:
                setattr(sample, name, _resized(sample.get(name), factors, load.shape))
        if 'gt_sem_seg' in sample:
            sample.gt_sem_seg = PixelData(sem_seg=_resample(sample.gt_sem_seg.sem_seg, load.shape))
        return dict(
            inputs=[_resample(image, load.shape)] * load.batch,
            data_samples=[copy.deepcopy(sample) for _ in range(load.batch)],
        )


def _resample(image: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    rows, cols = (
        torch.arange(new) * old // new for new, old in zip(shape, image.shape[-2:], strict=True)
    )
    return image[:, rows[:, None], cols]


def _resized(
    instances: InstanceData, factors: tuple[float, float], shape: tuple[int, int]
) -> InstanceData:
    instances = copy.copy(instances)
    if 'bboxes' in instances:
        boxes = instances.bboxes.clone()
        (boxes if torch.is_tensor(boxes) else boxes.tensor)[:, :4] *= torch.tensor(factors * 2)
        instances.bboxes = boxes
    if 'masks' in instances:
        instances.masks = instances.masks.resize(shape)
    return instances


def _boxes(packed: dict) -> int:
    return len(packed['data_samples'].get('gt_instances', ()))


def _box_counts(leaf: Samples) -> np.ndarray:
    counts = np.zeros(len(leaf), np.int32)
    if isinstance(leaf, HasRecords):
        for index in range(0, len(leaf), 1 + len(leaf) // _MOST_RECORDS):
            counts[index] = len(leaf.get_data_info(index).get('instances', ()))
    return counts


def find_worst_batch(loader: DataLoader, divisor: int) -> WorstBatch:
    dataset, batch_sampler = loader.dataset, loader.batch_sampler
    sizes = gather(dataset, map(image_sizes, leaves(dataset))).astype(float)
    counts = gather(dataset, map(_box_counts, leaves(dataset)))
    sources, source_count = sample_sources(dataset)
    batch_sizes = np.broadcast_to(batch_sampler.batch_size, source_count)
    if not np.ndim(batch_sampler.batch_size):
        sources, batch_sizes = np.zeros_like(sources), batch_sizes[:1]
    worst = []
    for source, batch in enumerate(batch_sizes.tolist()):
        indices = np.flatnonzero(sources == source)
        worst.append(
            _worst_of(_draws(dataset, indices, sizes[indices], counts[indices]), batch, divisor)
        )
    return max(worst, key=lambda found: found.load.batch * np.prod(found.load.shape))


def _draws(
    dataset: Samples, indices: np.ndarray, sizes: np.ndarray, counts: np.ndarray
) -> Iterator[dict]:
    """Run the pipeline on the samples that stand out in the metadata."""
    width, height = sizes.T
    extremes = (width * height, width, height, width / height, height / width, counts)
    for index in {int(indices[values.argmax()]) for values in extremes}:
        shapes = set()
        for draw in range(1, _DRAWS + 1):
            packed = dataset[index]
            if not isinstance(packed.get('inputs'), torch.Tensor):
                raise ValueError("mmext check needs the dataset's pipeline to end in PackDetInputs")
            yield packed
            shapes.add(packed['inputs'].shape)
            if draw == _DRAWS_IF_CONSTANT and len(shapes) == 1:
                break


def _worst_of(draws: Iterator[dict], batch: int, divisor: int) -> WorstBatch:
    crowded, seen = None, []
    for packed in draws:
        if crowded is None or _boxes(packed) > _boxes(crowded):
            crowded = packed
        sample, shape = packed['data_samples'], tuple(packed['inputs'].shape[-2:])
        seen.append((shape, tuple(sample.get('ori_shape', shape)[:2]), sample.get('img_path', '')))
    assert crowded is not None
    shape, _, file = max(seen, key=lambda draw: np.prod(draw[0]))
    if batch > 1:
        # A batch of a wide and a tall image is padded to a square. That is rare, but one such
        # batch is enough to end the job.
        shape = np.max([draw[0] for draw in seen], axis=0)
    height, width = (-(-int(side) // divisor) * divisor for side in shape)
    original = max((draw[1] for draw in seen), key=np.prod)
    return WorstBatch(Load(batch, (height, width), original), str(file), crowded)
