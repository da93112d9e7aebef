"""A toy job with each of the traits that make a step hard to repeat."""

import numpy as np
import torch
import torch.distributed as dist
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.registry import MODELS, OPTIM_WRAPPERS
from torch.utils.checkpoint import checkpoint

from tests.support.toy import ToyNet

from .jobs import STEPS, job, saving


class _SumOverRanks(torch.autograd.Function):
    """Gathers going forward and reduces going back, as torch's SyncBN, which needs a GPU, does."""

    @staticmethod
    def forward(ctx, own):
        parts = own.new_empty(dist.get_world_size(), *own.shape)
        if hasattr(dist, 'all_gather_single'):
            dist.all_gather_single(parts.flatten(0, 1), own)
        else:
            dist.all_gather(list(parts), own)
        return sum(parts)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        dist.distributed_c10d.all_reduce(gradient, async_op=True).wait()
        return gradient


class SyncNorm(torch.nn.BatchNorm2d):
    def forward(self, maps):
        moments = torch.stack([maps.mean((0, 2, 3)), maps.square().mean((0, 2, 3))])
        mean, square = _SumOverRanks.apply(moments)[..., None, None] / dist.get_world_size()
        self.running_mean.lerp_(mean.detach().flatten(), 0.1)
        return (maps - mean) * (square - mean**2 + 1e-5).rsqrt() * self.weight[:, None, None]


class Checkpointed(torch.nn.Sequential):
    is_reentrant = True

    def forward(self, maps):
        return checkpoint(super().forward, maps, use_reentrant=self.is_reentrant)


class Remembering(torch.nn.Module):
    """Keeps state outside any buffer, as Dynamic R-CNN's head does."""

    def __init__(self):
        super().__init__()
        self.calls, self.history, self.total = 0, dict(means=[]), torch.zeros(())
        self.generators = np.random.default_rng(0), torch.Generator().manual_seed(0)

    def forward(self, maps):
        self.calls += 1
        self.history['means'].append(maps.mean().item())
        self.total += self.generators[0].random() + torch.rand((), generator=self.generators[1])
        return maps + (self.calls + sum(self.history['means']) + self.total) % 1 * maps.square()


@MODELS.register_module(force=True)
class VariedNet(ToyNet):
    """The toy, which has dropout and BatchNorm, with one more trait."""

    def __init__(self, trait=None):
        super().__init__()
        block = [torch.nn.Conv2d(4, 4, 1), torch.nn.BatchNorm2d(4), torch.nn.Dropout(0.2)]
        self.trait = trait
        if trait == 'sync_norm':
            block[1] = SyncNorm(4)
            block[1].bias.requires_grad_(False)
        if trait == 'remembering':
            block.append(Remembering())
        middle = (Checkpointed if 'checkpoint' in str(trait) else torch.nn.Sequential)(*block)
        middle.is_reentrant = trait != 'new_checkpoint'
        self.layers.insert(3, middle)
        if trait == 'shared_checkpoint':
            self.layers.insert(3, middle)
        self.spare = torch.nn.Linear(1, 1) if trait == 'unused' else None

    def forward(self, inputs, number, mode='tensor'):
        outputs = super().forward(inputs, number, mode)
        if self.trait == 'second_look':
            self.eval().requires_grad_(False)
            outputs['loss'] = outputs['loss'] * super().forward(inputs, number, mode)['loss'].tanh()
            self.train().requires_grad_(True)
        if self.spare and number[0] % 2:
            outputs['loss_spare'] = self.spare(inputs[0].new_ones(1)).square()
        return outputs


@OPTIM_WRAPPERS.register_module(force=True)
class MixedOnCpu(AmpOptimWrapper):
    """MMEngine's wrapper refuses the CPU. Only newer torch has a scaler that works there."""

    def __init__(self, **options):
        OptimWrapper.__init__(self, **options)
        scales = hasattr(torch.amp, 'GradScaler')
        self.loss_scaler = (
            torch.amp.GradScaler('cpu', growth_interval=3)
            if scales
            else torch.cuda.amp.GradScaler(enabled=False)
        )
        self._scale_update_param, self.cast_dtype = None, torch.bfloat16


def varied(trait=None, steps=20, wrapper=None, **overrides):
    config = saving(job(STEPS | dict(max_iters=steps), randomness=dict(seed=0), **overrides))
    config['model'] = dict(type='VariedNet', trait=trait)
    config['optim_wrapper'] |= dict(accumulative_counts=1) | (wrapper or {})
    return config


def small_buckets(**options):
    return dict(model_wrapper_cfg=dict(bucket_cap_mb=1e-5, broadcast_buffers=False) | options)
