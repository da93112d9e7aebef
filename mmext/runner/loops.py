"""An iteration loop that resumes by skipping indices instead of samples."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from mmengine.registry import DATA_SAMPLERS
from mmengine.runner import IterBasedTrainLoop, Runner
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from mmext.core.protocols import PlansEpochs
from mmext.sampling.batch_samplers import AspectRatioBatchSampler
from mmext.sampling.orders import has_fixed_epochs
from mmext.sampling.stored_seed import resumed_seed, save_seed
from mmext.upstream.samplers import iterates_like


class EndlessBatches:
    """A batch sampler's epochs one after another, from batch number ``start``."""

    def __init__(self, batch_sampler: Any, start: int) -> None:
        self.batch_sampler = batch_sampler
        self.start = start

    def __iter__(self) -> Iterator[list[int]]:
        # Epochs of unknown length have to be replayed, though only as indices.
        epoch, skip = 0, self.start
        if self._length_is_exact() and len(self.batch_sampler):
            epoch, skip = divmod(self.start, len(self.batch_sampler))
        yield from itertools.islice(self._batches(epoch), skip, None)

    def _length_is_exact(self) -> bool:
        if iterates_like(self.batch_sampler, BatchSampler, AspectRatioBatchSampler):
            return has_fixed_epochs(self.batch_sampler.sampler)
        return isinstance(self.batch_sampler, PlansEpochs)

    def _batches(self, first_epoch: int) -> Iterator[list[int]]:
        sampler = getattr(self.batch_sampler, 'sampler', self.batch_sampler)
        for epoch in itertools.count(first_epoch):
            if hasattr(sampler, 'set_epoch'):
                sampler.set_epoch(epoch)
            batch = None
            for batch in self.batch_sampler:
                yield batch
            if batch is None:
                raise ValueError(
                    f'{type(self.batch_sampler).__name__} gave no batch in epoch {epoch}: '
                    'lower batch_size or set drop_last=False'
                )


class _Idle(tuple):
    """Stands in for the dataloader while the parent's constructor would start its workers."""

    dataset: Any


class ResumableIterBasedTrainLoop(IterBasedTrainLoop):
    """``IterBasedTrainLoop``, with the same arguments, that resumes at once and in the same order.

    Its workers also run on from one epoch into the next, without a pause or a restart.
    """

    def __init__(
        self, runner: Runner, dataloader: DataLoader | dict, *args: Any, **kwargs: Any
    ) -> None:
        self._loader_config = dataloader if isinstance(dataloader, dict) else {}
        diff_rank_seed = runner._randomness_cfg.get('diff_rank_seed', False)
        # What the Runner hands to the sampler.
        self._runner_seed = None if diff_rank_seed else runner.seed
        loader = runner.build_dataloader(dataloader, runner.seed, diff_rank_seed)
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            raise TypeError(
                f'ResumableIterBasedTrainLoop needs batches of indices, which this loader of '
                f'{type(loader.dataset).__name__} does not have: use IterBasedTrainLoop'
            )
        idle = _Idle()
        idle.dataset = loader.dataset
        super().__init__(runner, idle, *args, **kwargs)
        self.dataloader = loader
        self.position = None

    def run(self) -> Any:
        runner = self.runner
        batch_sampler = self._seeded_batch_sampler()
        runner.call_hook('before_train')
        runner.call_hook('before_train_epoch')
        # A twin, because hooks measure self.dataloader. DataLoader forbids plain assignment here.
        endless = copy.copy(self.dataloader)
        vars(endless)['batch_sampler'] = EndlessBatches(batch_sampler, self._iter)
        for data_batch in itertools.islice(endless, max(0, self._max_iters - self._iter)):
            runner.model.train()
            self.run_iter(data_batch)
            self._decide_current_val_interval()
            due = self._iter % self.val_interval == 0 or self._iter == self._max_iters
            if due and self._iter >= self.val_begin and runner.val_loop is not None:
                runner.val_loop.run()
            if self.stop_training:
                break
        runner.call_hook('after_train_epoch')
        runner.call_hook('after_train')
        return runner.model

    def _seeded_batch_sampler(self) -> Any:
        """The loader's batch sampler, built again if the checkpoint's seed is another one."""
        runner, batch_sampler = self.runner, self.dataloader.batch_sampler
        sampler = getattr(batch_sampler, 'sampler', batch_sampler)
        current = getattr(sampler, 'seed', self._runner_seed)
        seed: Any = resumed_seed(runner.message_hub)
        if seed is None:
            # A stock loop's checkpoint has only the Runner's seed, which is restored by now.
            seed = runner.seed if current in (None, self._runner_seed) else current
        if self._iter and seed != current:
            if isinstance(self._loader_config.get('sampler'), dict):
                batch_sampler = self._rebuild(seed)
            elif hasattr(sampler, 'seed'):
                sampler.seed = seed
        save_seed(runner.message_hub, seed)
        return batch_sampler

    def _rebuild(self, seed: int) -> Any:
        loader, config = self.dataloader, self._loader_config
        # Setting the seed would not do: some samplers use it up in their constructor.
        sampler = DATA_SAMPLERS.build(
            {**config['sampler'], 'seed': seed}, default_args=dict(dataset=loader.dataset)
        )
        if config.get('batch_sampler') is None:
            return BatchSampler(sampler, loader.batch_size, loader.drop_last)
        return DATA_SAMPLERS.build(
            config['batch_sampler'],
            default_args=dict(sampler=sampler, batch_size=config['batch_size']),
        )
