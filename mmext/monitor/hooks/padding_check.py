"""Notes the shapes of a run's first batches, for the finding ``padding_waste``."""

from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmext.compat.random_shapes import resizes_batches, shape_decisions
from mmext.core.protocols import DataBatch
from mmext.data.samplers.size_buckets import could_use_buckets
from mmext.monitor.findings.padding import Image, padding_waste
from mmext.monitor.probes.batch import size_divisor

from .monitor_hook import MonitorHook

STEPS = 40


class PaddingCheck(MonitorHook):
    """``PhaseTimerHook`` adds this hook to its runner. Once it has judged, it turns itself off."""

    channel = 'shapes'

    def begin(self) -> None:
        runner = self.runner
        self._steps: list[list[list[Image]]] = []
        self._divisor = size_divisor(runner.model)
        self.active = (
            self.run.training
            and could_use_buckets(runner.train_dataloader)
            and not resizes_batches(runner.model)
        )

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: DataBatch) -> None:
        if len(self._steps) == STEPS:
            self._judge()
            return
        # A rank that does the work of several pads each of its batches by itself.
        batches = getattr(getattr(runner.train_loop, 'tracker', None), 'batches', [data_batch])
        self._steps.append([_images_of(batch, self._divisor) for batch in batches])
        if not all(self._steps[-1]):
            self.active = False
        elif len(self._steps) == STEPS:
            self.recorder.write(dict(steps=self._steps))
            self.active = runner.rank == 0

    def _judge(self) -> None:
        for records in self.recorder.rounds():
            self.active, loader = False, self.runner.train_dataloader
            steps = list(zip(*(record['steps'] for record in records), strict=True))
            has_random_sizes = any(shape_decisions(loader.dataset))
            line = _line_to_add(loader, self.runner.cfg.get('train_dataloader') or {})
            if finding := padding_waste(steps, has_random_sizes, line):
                self.recorder.warn(finding)


def _images_of(batch: DataBatch, divisor: int) -> list[Image]:
    """Empty unless the batch is a list of images that know their files' sizes, as mmdet's is."""
    fields = batch if isinstance(batch, dict) else {}
    inputs, samples = fields.get('inputs'), fields.get('data_samples')
    if not isinstance(inputs, list) or not isinstance(samples, list):
        return []
    images: list[Image] = []
    for image, sample in zip(inputs, samples, strict=False):
        if getattr(image, 'ndim', 0) != 3 or not hasattr(sample, 'ori_shape'):
            return []
        # No batch sampler saves what the model adds to round a size up.
        height, width = (-(-side // divisor) * divisor for side in image.shape[1:])
        images.append((height, width, round(float(sample.ori_shape[1] / sample.ori_shape[0]), 2)))
    return images


def _line_to_add(loader: DataLoader, options: dict) -> str:
    # MMEngine merges no dict into a None, and torch takes no drop_last beside a batch sampler.
    delete = '_delete_=True, ' if options.get('batch_sampler', {}) is None else ''
    outer, inner = ('drop_last=False, ', ', drop_last=True') if loader.drop_last else ('', '')
    sampler = f"dict({delete}type='SizeBucketBatchSampler'{inner})"
    return f'train_dataloader = dict({outer}batch_sampler={sampler})'
