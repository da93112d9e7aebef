"""The private counters of MMEngine's two training loops, and of its optimizer wrapper."""

from typing import TypeAlias

from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner

TrainLoop: TypeAlias = EpochBasedTrainLoop | IterBasedTrainLoop


def set_epoch_count(loop: TrainLoop, epoch: int) -> None:
    loop._epoch = epoch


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


def mute_lost_gradient_warning(runner: Runner) -> None:
    """MMEngine warns of every resume within an accumulation, also if the gradients were kept."""
    runner.logger.addFilter(lambda record: 'some iterations is lost' not in str(record.msg))
