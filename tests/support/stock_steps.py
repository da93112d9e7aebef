"""mmdet's own models with their optimizers and hooks, on generated batches, and what a step costs."""

import time
from collections import Counter
from contextlib import ExitStack

import torch
from mmdet.registry import DATASETS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.structures import InstanceData

from mmext.compat.torch_internals import TorchDispatchMode, tree_flatten

from .runs import On, build
from .zoo import stock_config

_NO_LAUNCH = 'empty', 'new_empty', '_unsafe_view', 'record_stream', 'is_pinned', 'is_same_size'


@DATASETS.register_module(force=True)
class Packed(torch.utils.data.Dataset):
    """Samples as ``PackDetInputs`` gives them. ``boxes`` may list the counts that they have in turn."""

    def __init__(self, size, side, boxes=20, classes=80):
        self.size, self.side, self.classes, self.metainfo = size, side, classes, {}
        self.boxes = boxes if isinstance(boxes, list) else [boxes]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        rng, count = torch.Generator().manual_seed(index), self.boxes[index % len(self.boxes)]
        sizes = (0.05 + 0.5 * torch.rand(count, 2, generator=rng)) * self.side
        corners = torch.rand(count, 2, generator=rng) * (self.side - sizes)
        boxes = HorizontalBoxes(torch.cat([corners, corners + sizes], 1))
        labels = torch.randint(self.classes, (count,), generator=rng)
        shape = self.side, self.side
        sample = DetDataSample(metainfo=dict(img_id=index, img_shape=shape, ori_shape=shape))
        sample.gt_instances = InstanceData(bboxes=boxes, labels=labels)
        sample.ignored_instances = InstanceData(bboxes=boxes[:0], labels=labels[:0])
        image = torch.randint(256, (3, *shape), generator=rng, dtype=torch.uint8)
        return dict(inputs=image, data_samples=sample)


def step_job(name, side, steps, **overrides):
    """The whole model and its config's batch, from random weights."""
    config = stock_config(name)
    for mode in ('val', 'test'):
        config.update(
            dict.fromkeys(f'{mode}_{part}' for part in ('dataloader', 'cfg', 'evaluator'))
        )
    model, batch = config['model'], config['train_dataloader']['batch_size']
    model['backbone']['init_cfg'] = None
    model['data_preprocessor']['batch_augments'] = None  # YOLOX's would enlarge the images.
    config['train_dataloader'] = dict(
        batch_size=batch,
        sampler=dict(type='DefaultSampler', shuffle=False),
        dataset=dict(type='Packed', size=batch * steps, side=side),
    )
    config['train_cfg'] = dict(by_epoch=True, max_epochs=1)
    config.update(default_hooks=dict(checkpoint=None), visualizer=None)
    hooks = config.get('custom_hooks', [])
    config['custom_hooks'] = [hook for hook in hooks if hook['type'] == 'EMAHook']
    return config | dict(randomness=dict(seed=0), log_level='ERROR') | overrides


def thin_rtmdet(config):
    """As many layers and tensors, but so few channels that their arithmetic takes next to no time."""
    model = config['model']
    model['backbone']['widen_factor'] = 1 / 16
    model['neck'].update(in_channels=[16, 32, 64], out_channels=8)
    model['bbox_head'].update(in_channels=8, feat_channels=8)
    return config


class Launches(TorchDispatchMode):
    """Counts the operators that work on the GPU, by the part of the step that is under way."""

    def __init__(self):
        super().__init__()
        self.part, self.counts = 'other', Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        outputs = func(*args, **(kwargs or {}))
        if not (func.is_view or func.__name__.startswith(_NO_LAUNCH)):
            values = tree_flatten((args, outputs))[0]
            self.counts[self.part] += any(
                torch.is_tensor(v) and v.is_cuda and v.numel() for v in values
            )
        return outputs

    def enclose(self, owner, method, part):
        def counted(*args, **kwargs):
            outer, self.part = self.part, part
            try:
                return getattr(type(owner), method)(owner, *args, **kwargs)
            finally:
                self.part = outer

        vars(owner)[method] = counted


def count_step(folder, config):
    """The launches of the last step by its parts, and its waits. For the simulated GPU."""
    from simulated_cuda import waits

    launches, counting, found = Launches(), ExitStack(), {}

    def begin(runner, batch_idx, **_):
        if batch_idx + 1 < len(runner.train_dataloader):
            return
        model, wrapper = runner.model, runner.optim_wrapper
        launches.enclose(model, 'loss', 'head and loss')
        launches.enclose(model.data_preprocessor, 'forward', 'to the device')
        for method in ('extract_feat', 'forward_transformer'):
            if hasattr(model, method):
                launches.enclose(model, method, 'features')
        launches.enclose(wrapper, 'update_params', 'optimizer')
        launches.enclose(wrapper, 'backward', 'backward')
        for hook in runner.hooks:
            if hasattr(hook, 'ema_model'):
                launches.enclose(hook, 'after_train_iter', 'EMA')
        found['waits'] = -waits.value
        counting.enter_context(launches)

    def end(runner, **_):
        counting.close()
        if found:
            found['waits'] += waits.value

    hooks = [On('HIGHEST', before_train_iter=begin), On('LOWEST', after_train_iter=end)]
    build(folder, config, hooks).train()
    return launches.counts, found['waits']


def time_steps(folder, config, warm_up=3):
    """The seconds of each step, with its hooks. ``Packed`` samples are made beforehand."""
    marks = []

    def mark(runner, **_):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    runner = build(folder, config, [On('LOWEST', after_train_iter=mark)])
    if isinstance(dataset := runner.train_dataloader.dataset, Packed):
        samples = [dataset[index] for index in range(len(dataset))]
        dataset.__class__ = type('Loaded', (Packed,), dict(__getitem__=samples.__getitem__))
    runner.train()
    return torch.tensor(marks, dtype=torch.float64).diff()[warm_up:].numpy()
