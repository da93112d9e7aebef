"""Runs real steps of a config's model at small sizes, and counts the bytes of live tensors."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.logging import MessageHub
from mmengine.model.efficient_conv_bn_eval import turn_on_efficient_conv_bn_eval
from mmengine.optim import build_optim_wrapper
from mmengine.runner.activation_checkpointing import turn_on_activation_checkpointing
from torch.multiprocessing.reductions import StorageWeakRef

from mmext.compat.gpu_kernels import imitate_assigners_on_the_host, imitate_cuda_kernels
from mmext.compat.patches import Patches
from mmext.compat.runners import optim_wrappers
from mmext.compat.torch_internals import TorchDispatchMode, in_backward_pass, tree_flatten
from mmext.core.nested import dicts_in
from mmext.core.protocols import MeasuresBands
from mmext.engine.models import build_model, drop_amp_on_cpu, model_options

from .forecast import Forecast, is_small
from .worst_batch import WorstBatch


class DryRun:
    """A config's model and optimizer, ready for steps that change no weight."""

    def __init__(self, config: Config) -> None:
        model = model_options(config)
        _keep_all_detections(model.get('detector', model).get('test_cfg'))
        self.batch_side = _take_random_batch_resize(model.get('data_preprocessor') or {})
        # Some heads ask how far training has come.
        MessageHub.get_current_instance().update_info_dict(dict(iter=0, epoch=0))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.model = build_model(model).to(get_device())
        for module in self.model.modules():
            if isinstance(module, MeasuresBands):
                module.set_normalisation(128, 64)  # Memory does not depend on it.

        options = copy.deepcopy(config.optim_wrapper)
        self.accumulates = options.pop('accumulative_counts', 1) > 1
        self.skips_amp = drop_amp_on_cpu(options)
        self.shards_optimizer = _take_zero(options.get('optimizer') or {})
        self.wrapper = build_optim_wrapper(self.model, options)
        self._optimizers = [wrapper.optimizer for wrapper in optim_wrappers(self.wrapper)]
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group['lr'] = 0.0
                for parameter in filter(lambda p: p.requires_grad, group['params']):
                    parameter.grad = torch.zeros_like(parameter)
            optimizer.step()  # Creates its state.
            optimizer.zero_grad()

        if modules := config.get('activation_checkpointing'):
            turn_on_activation_checkpointing(self.model, modules)
        if modules := config.get('efficient_conv_bn_eval'):
            turn_on_efficient_conv_bn_eval(self.model, modules)

    def measure(self, batch: dict, training: bool) -> dict[str, int]:
        def step() -> None:
            data = dict(batch, inputs=_as_moved_to_a_gpu(batch['inputs']))
            if training:
                self.model.train_step(data, self.wrapper)
            else:
                self.model.val_step(data)

        self.model.train(training)
        with torch.set_grad_enabled(training), torch.random.fork_rng([]), Patches() as patches:
            torch.default_generator.manual_seed(0)
            imitate_assigners_on_the_host(patches, self.model)
            for module in self.model.modules():
                if hasattr(module, 'map_roi_levels'):
                    patches.set(module, 'map_roi_levels', _crowd_the_finest_level)
            if get_device() == 'cpu':
                imitate_cuda_kernels(patches)
            return count_step(self.model, self._optimizers, step)

    def forecast(self, worst: WorstBatch, training: bool) -> Forecast:
        names = [name for name, _ in self.model.named_modules()]
        fit = partial(
            Forecast,
            lambda load: self.measure(worst.dummy_batch(load), training),
            worst.load,
            attention=any(isinstance(m, torch.nn.MultiheadAttention) for m in self.model.modules()),
            pastes_masks=not training and any('mask' in n or 'decode_head' in n for n in names),
        )
        least_batch, fixed_size = worst.least_batch, False
        while True:
            try:
                return fit(least_batch=least_batch, fixed_size=fixed_size)
            except (AssertionError, RuntimeError, ValueError) as error:
                if 'more than 1 value per channel' in str(error) and least_batch < 2:
                    least_batch = 2  # Batch norm on a 1 x 1 map, as in SSDLite.
                elif is_small(worst.load.shape) and not fixed_size:
                    fixed_size = True  # Some models, such as SSD300, take only one size of image.
                else:
                    raise


def _as_moved_to_a_gpu(inputs: dict | list) -> dict | list:
    """Copies the images, so that the counter sees them allocated."""
    if isinstance(inputs, dict):
        return {branch: _as_moved_to_a_gpu(images) for branch, images in inputs.items()}
    return [None if image is None else image.clone() for image in inputs]


def _crowd_the_finest_level(rois: torch.Tensor, num_levels: int) -> torch.Tensor:
    """One RoI for each coarser level and the rest for the finest, which takes most memory.

    An untrained model's choice differs by chance between sizes, and a forecast would magnify that.
    """
    return torch.arange(num_levels - len(rois), num_levels, device=rois.device).clamp(min=0)


def _take_zero(optimizer: dict) -> bool:
    """Replaces ZeRO, which needs a process group, with the optimizer that it shards."""
    if 'ZeroRedundancyOptimizer' not in str(optimizer.get('type')):
        return False
    optimizer['type'] = getattr(torch.optim, optimizer.pop('optimizer_type'))
    for key in ('process_group', 'parameters_as_bucket_view', 'overlap_with_ddp'):
        optimizer.pop(key, None)
    return True


def _take_random_batch_resize(preprocessor: dict) -> int | None:
    """Removes YOLOX's random resize of batches, and returns the largest side that it may choose.

    It would change the image sizes that the forecast is trying out.
    """
    augments = preprocessor.get('batch_augments') or ()
    for augment in augments:
        if 'random_size_range' in augment:
            preprocessor['batch_augments'] = [other for other in augments if other is not augment]
            return max(augment['random_size_range'])
    return None


def _keep_all_detections(test_cfg: Mapping | None) -> None:
    """An untrained model detects nothing, where a trained one fills max_per_img."""
    for part in dicts_in(test_cfg):
        if 'score_thr' in part:
            part['score_thr'] = 0.0


class _Counter(TorchDispatchMode):
    def __init__(self, resident: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.peaks: dict[str, int] = {}
        self.stage = 'input'
        self._device = resident[0].device
        self._resident = {StorageWeakRef(tensor.untyped_storage()) for tensor in resident}
        self._live: dict[StorageWeakRef, int] = {}
        self._at_most = 0

    def __torch_dispatch__(
        self, func: Callable, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        outputs = func(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_flatten(outputs)[0]):
            if tensor.device == self._device and not tensor.is_sparse:
                storage = tensor.untyped_storage()
                if (key := StorageWeakRef(storage)) not in self._resident:
                    self._at_most += storage.nbytes() - self._live.get(key, 0)
                    self._live[key] = storage.nbytes()
        # torch 2.1 does not report freed storages. Look for them, but only if this may be a peak.
        if self._at_most > self.peaks.get(self.stage, 0):
            for key in [key for key in self._live if key.expired()]:
                self._at_most -= self._live.pop(key)
            self.peaks[self.stage] = max(self.peaks.get(self.stage, 0), self._at_most)
        return outputs


def count_step(
    model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer], step: Callable[[], object]
) -> dict[str, int]:
    """The most bytes alive in each stage of ``step``, weights and optimizer state aside.

    A stage starts where a module is entered or left, a gradient is ready, or the optimizer starts.
    """
    states = [value for o in optimizers for state in o.state.values() for value in state.values()]
    resident = [*model.parameters(), *model.buffers(), *filter(torch.is_tensor, states)]
    counter = _Counter(resident)

    def enter(stage: str) -> Callable[..., None]:
        def note(*_: object) -> None:
            # Activation checkpointing enters modules again, with other tensors alive.
            counter.stage = f'{stage}, going back' if in_backward_pass() else stage

        return note

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(enter(f'in {name}')))
            hooks.enter_context(module.register_forward_hook(enter(f'after {name}')))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(enter(f'gradient of {name}')))
        for optimizer in optimizers:
            hooks.enter_context(optimizer.register_step_pre_hook(enter('optimizer')))
        with counter:
            step()
    return counter.peaks
