"""Why a step ran out of memory, and the words for it, whether it was recovered or not."""

import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from mmengine.runner import Runner

from mmext.core.sizes import GIB, format_size
from mmext.monitor.probes.batch import BatchInfo
from mmext.monitor.probes.device import CudaProbe, DeviceMemory
from mmext.monitor.probes.model_memory import model_memory
from mmext.monitor.probes.oom_errors import at_the_failure, is_on_host, requested_bytes

from .finding import Finding
from .memory_use import ALLOCATOR_REMEDY, LEAK_REMEDY, MORE_GPUS, Growth

# Twice what mmdet's standard configs resize to.
_LARGE_IMAGE = 2 * 1333 * 800
_MANY_BOXES = 100
_MOST_FILES = 8
_OFTEN = 3  # From this many recoveries on, a finding says what to change.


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


def gather_evidence(
    runner: Runner, mode: str, batch: BatchInfo, error: BaseException, probe: CudaProbe | None
) -> Evidence:
    """Call this while the error is being handled, and so still holds the step's tensors."""
    memory = None
    if probe and not is_on_host(error):
        with suppress(RuntimeError):  # A failed CUDA call can leave the device unable to answer.
            memory = at_the_failure(probe.memory(), error)
    frames = traceback.walk_tb(error.__traceback__)
    return Evidence(
        mode,
        batch,
        memory=memory,
        model=model_memory(runner.model, runner.optim_wrapper, mode == 'train', runner.hooks),
        requested=requested_bytes(error),
        files=tuple(frame.f_code.co_filename for frame, _ in frames),
    )


class Recovery(NamedTuple):
    evidence: Evidence
    step: int  # Of training. For validation, the one that it follows.
    seconds: float  # Beyond a usual step's.
    number: int  # Among this rank's recoveries in that mode.


def explain_recoveries(rank: int, recoveries: list[Recovery]) -> tuple[Finding, str, list[str]]:
    """One finding for one or more of a mode, with its details and its files."""
    evidence, step, _, number = recoveries[-1]
    mode, cause = evidence.mode, find_cause(evidence)
    if mode == 'train':
        where = f'train step {step}'
        how = 'with the activations off the device, for the same gradients'
    else:
        where = f'a {mode} step'
        how = 'after freeing cached memory' if evidence.batch.size == 1 else 'one image at a time'
    if len(recoveries) > 1:
        where += f' and {len(recoveries) - 1} before it'
    message = (
        f'Rank {rank} ran out of memory in {where}, and did the work again {how}. That cost '
        f'{sum(recovery.seconds for recovery in recoveries):.1f} s. {cause.evidence}'
    )
    if number >= _OFTEN:
        message += f' This has happened {number} times now. {cause.remedy}'
    files = list(dict.fromkeys(file for r in recoveries for file in r.evidence.batch.files))
    details = f'  cause: {cause.name}\n{describe_evidence(evidence, files)}'
    return Finding('oom_recovered', rank, message), details, files


def describe_evidence(evidence: Evidence, files: list[str]) -> str:
    memory, parts = evidence.memory, dict(evidence.model)
    lines = [f'batch: {evidence.batch}', f'usual: {evidence.usual or "not known yet"}']
    if files:
        more = ', ...' if len(files) > _MOST_FILES else ''
        lines.append(f'files: {", ".join(files[:_MOST_FILES])}{more}')
    if memory:
        parts['activations and the rest'] = max(0, memory.allocated - sum(parts.values()))
    lines.append(f'held: {", ".join(f"{name} {format_size(n)}" for name, n in parts.items())}')
    if memory:
        lines.append(
            f'device: {format_size(memory.total)} in all, {format_size(memory.free)} free, '
            f'{format_size(memory.reserved - memory.allocated)} reserved but unused, '
            f'{format_size(memory.outside)} other processes and contexts, {memory.retries} retries'
        )
    if evidence.requested:
        lines.append(f'asked for: {format_size(evidence.requested)} more')
    return '\n'.join(f'  {line}' for line in lines)
