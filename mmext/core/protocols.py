"""What one package may ask of another's objects, and of a user's. Test with ``isinstance``."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

Batch = list[int]  # Indices into a dataset.
DataBatch = dict | Sequence | None  # What a loader gives: the samples, collated.
BatchSize = int | Sequence[int]  # One for all sources, or one for each.


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> dict: ...

    def load_state_dict(self, state: dict, /) -> None: ...


# Datasets


@runtime_checkable
class Samples(Protocol):
    """Any dataset that is read by index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> dict: ...


@runtime_checkable
class HasRecords(Samples, Protocol):
    """MMEngine's kind of dataset, which can describe a sample without loading it."""

    def get_data_info(self, index: int, /) -> dict: ...


@runtime_checkable
class HasImageSizes(Protocol):
    def image_sizes(self) -> np.ndarray:
        """The width and height of every sample, which is quicker than reading each record."""


@runtime_checkable
class NamesSources(Protocol):
    def get_dataset_source(self, index: int, /) -> int:
        """The number of the source that a sample belongs to."""


@runtime_checkable
class HasTiles(Protocol):
    def tile_layout(self) -> np.ndarray:
        """A row for each sample, with the columns that ``data/samplers/sweep.py`` names."""


@runtime_checkable
class UsesCache(Protocol):
    """``BaseTileDataset``, for the samplers and hooks that must work without the raster extra."""

    @property
    def cache_budget(self) -> int:
        """The bytes of cache on a machine, or 0 without a cache. The same on every rank."""

    @property
    def cache_size_option(self) -> str:
        """``cache.size`` as the config has it."""

    @property
    def decoded_bytes(self) -> int:
        """The bytes that a cache would need to hold the whole dataset."""

    def cache_counters(self) -> dict[str, int] | None:
        """Hits, misses, evictions, bytes held and size, for the whole machine."""

    def reads_ahead(self) -> bool:
        """Whether ``expect`` would be of use now."""

    def expect(self, indices: np.ndarray, share: float) -> None:
        """This rank will read these in this order. They are ``share`` of all that it will read."""


# Models


@runtime_checkable
class MeasuresBands(Protocol):
    """A data preprocessor that takes its normalisation from the data."""

    def measure_once(self, dataset: Samples) -> None: ...

    def set_normalisation(self, mean: float, std: float) -> None: ...


# Samplers


@runtime_checkable
class Seeded(Protocol):
    seed: int


@runtime_checkable
class FollowsEpochs(Protocol):
    def set_epoch(self, epoch: int, /) -> None: ...


@runtime_checkable
class HasEpoch(Protocol):
    epoch: int


@runtime_checkable
class HasGlobalOrder(Protocol):
    def global_order(self) -> np.ndarray:
        """The current epoch's draws for all ranks. They follow from the seed and epoch alone."""


@runtime_checkable
class CountsSources(Protocol):
    source_counts: np.ndarray  # The draws from each source in a typical epoch.


@runtime_checkable
class SplitsByMachine(Protocol):
    machines: int  # Draw p of the global order is for machine p % machines.


@runtime_checkable
class Sweeps(Protocol):
    """A sampler whose order follows from the size of the cache too."""

    sweep_basis: dict | None

    def keep_sweep(self, basis: dict, /) -> None:
        """Plan from a stored ``sweep_basis``, to reproduce its order."""


# Batch samplers


class Batches(Protocol):
    """Any batch sampler."""

    def __iter__(self) -> Iterator[Batch]: ...

    def __len__(self) -> int: ...


@runtime_checkable
class WrapsSampler(Protocol):
    sampler: Iterable[int]


@runtime_checkable
class HasBatchSize(Protocol):
    batch_size: BatchSize


@runtime_checkable
class DropsLast(Protocol):
    drop_last: bool


@runtime_checkable
class HasMeanBatchSize(Protocol):
    mean_batch_size: float


@runtime_checkable
class GroupsDraws(Protocol):
    def group(self, draws: Iterable[int], batch_size: BatchSize, fill: bool) -> Iterator[Batch]:
        """Batch all of these draws by the batch sampler's own rule, such as by orientation.

        With ``fill``, a batch that would be short repeats its own draws.
        """


class JobPlan(Protocol):
    def batches(self, rank: int) -> Iterator[Batch]: ...


@runtime_checkable
class PlansEpochs(Protocol):
    def plan(self) -> JobPlan:
        """The current epoch's batches for all ranks: exactly ``len()`` for each."""


# Loops


@runtime_checkable
class AmendsCheckpoints(Protocol):
    def amend_newest(self, change: Callable[[dict], bool], /) -> None: ...


@runtime_checkable
class WrapsModelStep(Protocol):
    """A loop that calls ``step_wrapper(step, batch)``, if that is set, in place of ``step(batch)``."""

    step_wrapper: Callable | None


class Evaluator(Protocol):
    def evaluate(self, size: int) -> dict: ...


@runtime_checkable
class Evaluates(Protocol):
    evaluator: Evaluator


def base_sampler(batch_sampler: Batches) -> Iterable:
    """The object that holds the seed and the epoch."""
    return batch_sampler.sampler if isinstance(batch_sampler, WrapsSampler) else batch_sampler


class Index(NamedTuple):
    arrays: dict[str, np.ndarray]  # The bulk. A machine holds one read-only copy of these.
    state: dict[str, object]  # The rest, which is pickled, and which each rank has for itself.


# Is called with each file, folder or URL before that is read, whether or not it exists.
DependsOn = Callable[[str], None]
BuildIndex = Callable[[DependsOn], Index]


@runtime_checkable
class BuildsIndex(Protocol):
    """A dataset with an index of its own kind. ``SharedDataset`` takes this method's place."""

    def obtain_index(self, options: dict[str, object], build: BuildIndex) -> Index:
        """``build``'s result, which must follow from ``options`` and the files that it names."""


class MicroBatches(list):
    """The batches of one step on a rank that does the work of several, or the requests for them."""
