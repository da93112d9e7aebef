"""Why a step ran out of memory, as a pure function of the evidence."""

from dataclasses import dataclass, field
from typing import NamedTuple

from mmext.core.sizes import GIB, format_size
from mmext.monitor.probes.batch import BatchInfo
from mmext.monitor.probes.device import DeviceMemory

from .remedies import ALLOCATOR_REMEDY, LEAK_REMEDY, MORE_GPUS
from .trend import Growth

# Twice what mmdet's standard configs resize to.
_LARGE_IMAGE = 2 * 1333 * 800
_MANY_BOXES = 100


class Cause(NamedTuple):
    name: str
    evidence: str
    remedy: str


@dataclass(frozen=True)
class Evidence:
    mode: str
    batch: BatchInfo
    usual: BatchInfo | None = None  # The median of the latest batches.
    memory: DeviceMemory | None = None
    model: dict[str, int] = field(default_factory=dict)
    requested: int = 0
    growth: Growth | None = None  # Of what is held between steps.
    files: tuple[str, ...] = ()  # The source files in the traceback.

    def passed_through(self, *names: str) -> bool:
        return any(name in file for file in self.files for name in names)


def find_cause(evidence: Evidence) -> Cause:
    return _device_cause(evidence) or _batch_cause(evidence)


def likeliest_cause(evidence: Evidence) -> tuple[str, str]:
    """The cause's name, and its explanation with the cure."""
    cause = find_cause(evidence)
    return cause.name, f'{cause.evidence} {cause.remedy}'


def _device_cause(evidence: Evidence) -> Cause | None:
    memory = evidence.memory
    # If even an empty GPU could not meet the request, the batch is to blame and not the GPU's state.
    if memory is None or evidence.requested + sum(evidence.model.values()) > memory.total:
        return None
    if memory.outside > max(2 * GIB, 0.2 * memory.total) and memory.outside >= evidence.requested:
        return Cause(
            'other_process',
            f"Another process: {format_size(memory.outside)} of this GPU's "
            f'{format_size(memory.total)} is held outside this rank.',
            'Find it with nvidia-smi, or choose a free GPU with visible_devices.',
        )
    if evidence.growth and evidence.growth.amount > 0.1 * memory.total:
        return Cause(
            'leak',
            f'A leak: the memory held between steps grew by {format_size(evidence.growth.amount)} '
            f'in {evidence.growth.span:.0f} steps.',
            f'{LEAK_REMEDY} More GPUs will not help.',
        )
    unused = memory.reserved - memory.allocated
    if unused > 0.15 * memory.total and unused > evidence.requested > 0:
        return Cause(
            'fragmentation',
            f'Fragmentation: {format_size(unused)} is reserved but unused, yet no piece of it holds '
            f'{format_size(evidence.requested)}.',
            ALLOCATOR_REMEDY,
        )
    if sum(evidence.model.values()) > 0.8 * memory.total:
        return Cause(
            'model_too_large',
            f'The model is too large: with gradients and optimizer state it takes '
            f'{format_size(sum(evidence.model.values()))} before any image.',
            'Freeze stages, which a resume can follow, or start anew with a smaller backbone or a '
            f'lighter optimizer. {MORE_GPUS}',
        )
    return None


def _batch_cause(evidence: Evidence) -> Cause:
    batch, usual, loader = evidence.batch, evidence.usual, f'{evidence.mode}_dataloader'
    if evidence.mode != 'train' and evidence.passed_through('mask_head'):
        return Cause(
            'full_size_masks',
            "Masks are pasted at the original image's size, one for each detection.",
            'Lower max_per_img or raise score_thr in model.test_cfg, or evaluate on tiles with '
            f'CachedRasterDataset. {MORE_GPUS}',
        )
    growth = batch.pixels / usual.pixels if usual and usual.pixels else 1
    crowding = batch.most_boxes / max(1, usual.most_boxes) if usual else 1
    large = growth >= 2 or batch.pixels > _LARGE_IMAGE
    in_assigner = evidence.passed_through('assigners', 'bbox_overlaps')
    crowded = crowding >= max(3, growth) or (in_assigner and not large)
    if crowded and batch.most_boxes >= _MANY_BOXES:
        return Cause(
            'too_many_boxes',
            f'Too many boxes: one image has {batch.most_boxes}, and the assigner compares each with '
            'every anchor.',
            'Set gpu_assign_thr=100 in MaxIoUAssigner, or train on smaller crops or tiles. '
            f'{MORE_GPUS}',
        )
    if batch.pixels and (large or batch.size == 1):
        height, width = batch.shape[-2:]
        return Cause(
            'images_too_large',
            f'The images are too large: {width} x {height} px, and memory grows with their area.',
            f"Put a Resize or RandomCrop in {loader}'s pipeline or lower its scale, or cut tiles "
            f'with CachedRasterDataset. {MORE_GPUS}',
        )
    remedy = f'Set {loader}.batch_size={max(1, batch.size // 2)}'
    if evidence.mode == 'train':
        remedy += (
            ' with twice the accumulative_counts in optim_wrapper (and twice the max_iters, if the '
            'config has that), or try --amp'
        )
    return Cause(
        'batch_too_large',
        f'The batch is too large: {batch.size} samples on each GPU.',
        f'{remedy}. More GPUs will not help unless you also lower batch_size, which counts for '
        'each GPU.',
    )
