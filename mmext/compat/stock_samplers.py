"""What is known of the samplers that torch, MMEngine and mmdet ship."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from itertools import islice

import mmengine.dist.utils
import torch.distributed
from mmengine.dataset import DefaultSampler, InfiniteSampler
from mmengine.dist import get_dist_info
from torch.utils.data import DataLoader, DistributedSampler, Sampler

from mmext.core.protocols import Batches, PlansEpochs, base_sampler

from .classes import loaded_classes
from .patches import Patches

_MMDET = 'mmdet.datasets.samplers'


class SamplerKind(Enum):
    """How a sampler draws. In the first three, all ranks make one list and each takes its share."""

    PERMUTATION = auto()  # The list is torch.randperm, seeded with seed + epoch.
    SHARED_LIST = auto()  # The list is made in another way, also from the seed and the epoch.
    ENDLESS_PERMUTATIONS = auto()  # The list is one permutation after another, from the seed.
    ENDLESS = auto()  # It never ends, and draws in some other way.
    UNKNOWN = auto()


def kind_of(sampler: Iterable) -> SamplerKind:
    """A subclass counts as its parent only if it has no ``__iter__`` of its own."""
    lists = f'{_MMDET}.ClassAwareSampler', f'{_MMDET}.multi_data_sampler.MultiDataSampler'
    endless = f'{_MMDET}.MultiSourceSampler', f'{_MMDET}.GroupMultiSourceSampler'
    known = {
        SamplerKind.PERMUTATION: (DefaultSampler, DistributedSampler),
        SamplerKind.SHARED_LIST: loaded_classes(*lists),
        SamplerKind.ENDLESS_PERMUTATIONS: (InfiniteSampler,),
        SamplerKind.ENDLESS: loaded_classes(*endless),
    }
    kinds = (kind for kind, classes in known.items() if iterates_like(sampler, *classes))
    return next(kinds, SamplerKind.UNKNOWN)


def iterates_like(sampler: Iterable, *classes: type[Sampler]) -> bool:
    return any(isinstance(sampler, c) and type(sampler).__iter__ is c.__iter__ for c in classes)


def is_endless(batch_sampler: Batches) -> bool:
    """Whether it is known to draw for ever, whatever its ``len()`` says."""
    endless = SamplerKind.ENDLESS, SamplerKind.ENDLESS_PERMUTATIONS
    plans = isinstance(batch_sampler, PlansEpochs)
    return not plans and kind_of(base_sampler(batch_sampler)) in endless


def most_batches(length: int) -> int:
    """A batch sampler of this ``len()`` that yields more batches than this is taken to be endless."""
    return 2 * length + 100


def overstates_length(batch_sampler: Batches) -> bool:
    """Whether it is one of mmdet's batch samplers, which can yield fewer batches than ``len()``."""
    names = 'AspectRatio', 'TrackAspectRatio', 'MultiDataAspectRatio'
    paths = (f'{_MMDET}.batch_sampler.{name}BatchSampler' for name in names)
    return iterates_like(batch_sampler, *loaded_classes(*paths))


def count_batches(loader: DataLoader) -> int:
    """The batches in the loader's next epoch. Counting them does not move its samplers on."""
    batches, length = loader.batch_sampler, len(loader)
    if not overstates_length(batches) or is_endless(batches):
        return length
    twin = copy.copy(batches)
    for name in {'_aspect_ratio_buckets', '_buckets'} & set(vars(twin)):
        vars(twin)[name] = [[] for _ in vars(twin)[name]]
    try:
        twin.sampler = copy.deepcopy(batches.sampler, {id(loader.dataset): loader.dataset})
    except TypeError:  # It draws from a generator, which cannot be copied.
        return length
    count = sum(1 for _ in islice(twin, most_batches(length) + 1))
    return count if count <= most_batches(length) else length


def rank_and_world_size(sampler: Iterable) -> tuple[int, int]:
    """The rank that a sampler draws for and the number of ranks, which may differ from the job's."""
    rank, world_size = get_dist_info()
    own = vars(sampler)
    return own.get('rank', rank), own.get('world_size', own.get('num_replicas', world_size))


def splits_evenly(sampler: Sampler) -> bool:
    """Whether a sampler with fixed epochs has the same ``len()`` on every rank."""
    return sampler.total_size % rank_and_world_size(sampler)[1] == 0


def for_all_ranks(sampler: Sampler) -> Sampler:
    """A copy of a ``SHARED_LIST`` sampler that yields the whole list."""
    whole = copy.copy(sampler)
    whole.rank, whole.world_size, whole.num_samples = 0, 1, sampler.total_size
    return whole


def give_epochs(sampler: InfiniteSampler) -> None:
    """Make ``set_epoch`` set ``sampler.epoch``. InfiniteSampler's own does nothing."""
    sampler.epoch = 0
    sampler.set_epoch = partial(setattr, sampler, 'epoch')


@contextmanager
def pretending(rank: int, world_size: int, machines: int | None = None) -> Iterator[None]:
    """Samplers that are built within this take themselves for that rank of such a job."""
    with Patches() as patches:
        for module in (mmengine.dist.utils, torch.distributed):
            patches.set(module, 'get_rank', lambda group=None: rank)
            patches.set(module, 'get_world_size', lambda group=None: world_size)
        if machines is not None:
            patches.set_variable('GROUP_WORLD_SIZE', str(machines))
        yield
