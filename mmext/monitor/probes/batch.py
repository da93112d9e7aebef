"""What a batch holds, read from its shapes alone."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mmext.core.nested import flatten
from mmext.core.protocols import DataBatch

if TYPE_CHECKING:  # `mmext report` uses this module, and runs without torch.
    import torch


@dataclass(frozen=True)
class BatchInfo:
    shape: list[int] = field(default_factory=list)  # Once padded and stacked.
    boxes: int = 0
    most_boxes: int = 0  # In one image.
    files: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.shape[0] if self.shape else 0

    @property
    def pixels(self) -> int:
        """Of one image."""
        return math.prod(self.shape[-2:]) if len(self.shape) > 2 else 0

    def __str__(self) -> str:
        shape = 'x'.join(map(str, self.shape)) or 'of unknown shape'
        return f'{shape} with {self.boxes} boxes' if self.boxes else shape


def size_divisor(model: 'torch.nn.Module') -> int:
    """To a multiple of what the model's preprocessor pads images."""
    # mmdet's preprocessors call it pad_size_divisor, and mmseg's size_divisor.
    preprocessor = getattr(getattr(model, 'module', model), 'data_preprocessor', None)
    preprocessor = getattr(preprocessor, 'data_preprocessor', preprocessor)  # One with branches.
    return getattr(preprocessor, 'pad_size_divisor', getattr(preprocessor, 'size_divisor', 1)) or 1


def describe_batch(batch: DataBatch, divisor: int = 1) -> BatchInfo:
    inputs: object = batch
    samples = []
    if isinstance(batch, dict):
        inputs = batch.get('inputs', next(iter(batch.values()), None))
        samples = flatten(batch.get('data_samples', []))
    elif isinstance(batch, list | tuple) and batch:
        inputs = batch[0]
    if hasattr(inputs, 'shape'):
        shape = list(inputs.shape)
    else:
        shapes = [item.shape for item in flatten(inputs) if hasattr(item, 'shape')]
        shape = [len(shapes), *map(max, zip(*shapes, strict=False))] if shapes else []
    if len(shape) > 3:
        shape[-2:] = [-(-side // divisor) * divisor for side in shape[-2:]]
    counts = [len(getattr(sample, 'gt_instances', ())) for sample in samples]
    files = [str(sample.img_path) for sample in samples if hasattr(sample, 'img_path')]
    return BatchInfo(shape, sum(counts), max(counts, default=0), list(dict.fromkeys(files)))
