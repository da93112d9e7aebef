"""What mmext reads and sets of MMEngine's Runner, its loops and its optimizer wrappers."""

import traceback
from collections.abc import Callable
from typing import Literal, TypeAlias, TypeVar, cast

import torch
from mmengine.dist import broadcast_object_list, is_main_process
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, IterBasedTrainLoop, LogProcessor, Runner
from mmengine.runner.loops import _InfiniteDataloaderIterator, _update_losses
from mmengine.visualization import BaseVisBackend, Visualizer
from torch.nn import Module
from torch.utils.data import DataLoader

from mmext.core.protocols import DataBatch, Samples
from mmext.core.sizes import MIB

Mode = Literal['train', 'val', 'test']
MODES: tuple[Mode, ...] = ('train', 'val', 'test')
HookType = TypeVar('HookType', bound=Hook)
Value = TypeVar('Value')
TrainLoop: TypeAlias = EpochBasedTrainLoop | IterBasedTrainLoop


def built_loops(runner: Runner) -> dict[Mode, BaseLoop]:
    """The loops that exist by now. Reading ``runner.train_loop`` would build it and its dataset."""
    loops = runner._train_loop, runner._val_loop, runner._test_loop
    return {m: loop for m, loop in zip(MODES, loops, strict=True) if isinstance(loop, BaseLoop)}


def metrics_of(runner: Runner, mode: Mode) -> list[BaseMetric]:
    """Empty for a loop whose evaluator is of the user's own kind."""
    return list(getattr(getattr(built_loops(runner).get(mode), 'evaluator', None), 'metrics', ()))


def build_train_loader(runner: Runner, loader: DataLoader | dict) -> DataLoader:
    """The dataloader as a stock loop's constructor would build it."""
    return runner.build_dataloader(loader, runner.seed, seed_for_samplers(runner) is None)


def loader_config(runner: Runner, mode: Mode) -> dict:
    """A script may have given a DataLoader instead."""
    return getattr(runner, f'_{mode}_dataloader')


def rebuild_loader(runner: Runner, mode: Mode, config: dict) -> None:
    """Gives a loop's loader a new dataset and sampler. Hooks and the loop keep the same loader."""
    loop, new = built_loops(runner)[mode], build_train_loader(runner, config)
    parts = dict(dataset=new.dataset, sampler=new.sampler, batch_sampler=new.batch_sampler)
    vars(loop.dataloader).update(parts, _iterator=None)
    if hasattr(loop, 'tracker'):
        loop.tracker.follow_loader()
    elif isinstance(loop, IterBasedTrainLoop):
        loop.dataloader_iterator = _InfiniteDataloaderIterator(loop.dataloader)
    recount_steps(loop)


def seed_for_samplers(runner: Runner) -> int | None:
    """None under ``diff_rank_seed``: the sampler must then agree on a seed with the other ranks."""
    return None if runner._randomness_cfg.get('diff_rank_seed') else runner.seed


def seed_of_rank(runner: Runner, rank: int) -> int:
    """``runner.seed`` as that rank has it: ``diff_rank_seed`` adds the rank to the job's seed."""
    return (
        runner.seed if seed_for_samplers(runner) is not None else runner.seed - runner.rank + rank
    )


def as_on_rank_0(value: Value) -> Value:
    """Rank 0's value. It is a collective, so only the runner calls it, and on every rank."""
    shared = [value]
    broadcast_object_list(shared)
    return shared[0]


def done_on_rank_0(work: Callable[[], Value]) -> Value:
    """What ``work`` gives on rank 0, or its error, on every rank. A collective too."""
    if not is_main_process():
        value, failure = as_on_rank_0((None, None))
        if failure:
            raise failure
        return cast(Value, value)
    try:
        result = work()
    except Exception as error:
        # Not every error can be pickled, but its kind decides whether a restart follows.
        kinds = (FileNotFoundError, OSError, ValueError, ImportError)
        kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
        as_on_rank_0((None, kind(str(error))))
        raise
    return as_on_rank_0((result, None))[0]


def bare_model(runner: Runner) -> Module:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def reloads_batches_to_resume(loop: BaseLoop) -> bool:
    """The stock iteration loop resumes by loading every earlier batch, without calling a hook."""
    return type(loop).run is IterBasedTrainLoop.run and loop.iter > 0


def compiles(runner: Runner) -> bool:
    """``compile=dict()`` turns torch.compile on, although an empty dict is false."""
    return runner.cfg.get('compile') not in (None, False)


def untraced(runner: Runner, function: Callable) -> Callable:
    """Keeps torch.compile out of it. A job without that is spared the compiler's slow import."""
    return torch.compiler.disable(function) if compiles(runner) else function


def add_hook(runner: Runner, hook: HookType) -> HookType:
    """Register ``hook`` unless the runner has one of its class, and return the runner's."""
    for other in runner.hooks:
        if isinstance(other, type(hook)):
            return other
    # The runner may be looping over its hooks right now, and would then call one of them twice.
    runner._hooks = list(runner._hooks)
    runner.register_hook(hook)
    return hook


def named_backends(visualizer: Visualizer) -> dict[str, BaseVisBackend]:
    return visualizer._vis_backends


class FullPeakLogProcessor(LogProcessor):
    """The `memory:` figure of MMEngine's log lines, also where a hook has reset torch's peak."""

    hidden_peak: Callable[[], int] | None = None  # In bytes.

    def _get_max_memory(self, runner: Runner) -> int:
        least = self.hidden_peak() // MIB if self.hidden_peak else 0
        return max(super()._get_max_memory(runner), least)


def without_losses(loop: BaseLoop, mode: Mode, outputs: list) -> list:
    """A model may end its predictions with their losses, which the loop keeps for its figures."""
    return _update_losses(outputs, getattr(loop, f'{mode}_loss'))[0]


def set_epoch_count(loop: TrainLoop, epoch: int) -> None:
    loop._epoch = epoch


def recount_steps(loop: TrainLoop) -> None:
    """The length of an epoch may have changed since the loop was built."""
    if isinstance(loop, EpochBasedTrainLoop):
        loop._max_iters = loop.max_epochs * len(loop.dataloader)


def set_step_count(loop: TrainLoop, step: int) -> None:
    if step != loop.iter:
        loop._iter = step
        loop.runner.optim_wrapper.initialize_count_status(loop.runner.model, step, loop.max_iters)


def set_last_step(loop: TrainLoop, last: int) -> None:
    """Move the end of training, for the log's estimates and for gradient accumulation too."""
    loop._max_iters = last
    loop.runner.message_hub.update_info('max_iters', last)
    if not isinstance(wrapper := loop.runner.optim_wrapper, OptimWrapperDict):
        wrapper._max_counts, wrapper._remainder_counts = last, last % wrapper._accumulative_counts


def validation_is_due(loop: TrainLoop) -> bool:
    """Whether the stock loop would validate after the epoch or step that it has just counted."""
    loop._decide_current_val_interval()
    by_epoch = isinstance(loop, EpochBasedTrainLoop)
    done, last = (loop.epoch, loop.max_epochs) if by_epoch else (loop.iter, loop.max_iters)
    due = done >= loop.val_begin and (done % loop.val_interval == 0 or done == last)
    return due and loop.runner.val_loop is not None


def is_accumulating(wrapper: OptimWrapper) -> bool:
    """Whether gradients have been computed that the optimizer has not yet applied."""
    return not wrapper.should_update()


def sharded_optimizers(runner: Runner) -> list[torch.optim.Optimizer]:
    """Those of ZeRO, whose state can be read only by all ranks together."""
    optimizers = (wrapper.optimizer for wrapper in optim_wrappers(runner.optim_wrapper))
    return [each for each in optimizers if hasattr(each, 'consolidate_state_dict')]


def accumulation_of(wrapper: OptimWrapper) -> int:
    return wrapper._accumulative_counts


def training_loss(model: Module, batch: DataBatch) -> torch.Tensor:
    """What the stock ``train_step`` works out before its backward pass."""
    losses = model._run_forward(model.data_preprocessor(batch, True), mode='loss')
    return model.parse_losses(losses)[0].sum()


def trained_weights(checkpoint: dict) -> dict:
    """EMAHook saves its averages as the weights, and the trained weights in the averages' place."""
    averages = checkpoint.get('ema_state_dict', {})
    swapped = {k.removeprefix('module.'): v for k, v in averages.items() if k.startswith('module.')}
    return checkpoint['state_dict'] | (swapped if 'steps' in averages else {})


def hook_that_raised(error: BaseException) -> Hook | None:
    """Out of a loop over the hooks, such as that of ``Runner.call_hook``."""
    found = (frame.f_locals.get('hook') for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((hook for hook in found if isinstance(hook, Hook)), None)


def mute_lost_gradient_warning(runner: Runner) -> None:
    """MMEngine warns of every resume within an accumulation, also if the gradients were kept."""
    runner.logger.addFilter(lambda record: 'some iterations is lost' not in str(record.msg))


def optim_wrappers(wrapper: OptimWrapper | dict | None) -> list[OptimWrapper]:
    """A wrapper for each optimizer. None yet if it is still a config, as under ``runner.test()``."""
    wrappers = list(wrapper.values()) if isinstance(wrapper, OptimWrapperDict) else [wrapper]
    return [] if wrapper is None or isinstance(wrapper, dict) else wrappers


def built_datasets(runner: Runner) -> dict[Mode, Samples]:
    """Those of the built loops that are read by index."""
    loops = built_loops(runner).items()
    found = {mode: getattr(loop.dataloader, 'dataset', None) for mode, loop in loops}
    return {mode: own for mode, own in found.items() if isinstance(own, Samples)}
