"""One line for the log on how a job is divided among its ranks."""

from collections.abc import Sequence, Sized

from torch.utils.data import DataLoader

from mmext.core.protocols import BatchSize, HasBatchSize


def batch_size_of(loader: DataLoader) -> BatchSize | None:
    batches = loader.batch_sampler
    return batches.batch_size if isinstance(batches, HasBatchSize) else loader.batch_size


def describe_split(loader: DataLoader, world_size: int) -> str:
    size = batch_size_of(loader)
    if not isinstance(loader.dataset, Sized) or size is None:
        return f'Job split: {world_size} ranks, each with the whole model and its own batch'
    total = [n * world_size for n in size] if isinstance(size, Sequence) else size * world_size
    samples = len(loader.dataset)
    return (
        f'Job split: {samples} samples in all, {-(-samples // world_size)} a rank on {world_size} '
        f'ranks; batch {size} a rank, {total} in all. Each rank holds the whole model and its batch.'
    )
