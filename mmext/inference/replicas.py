"""Runs tasks on threads, so that some read their tiles while others use the model.

A GPU has one replica of the model. On the CPU each core has its own replica. That is faster than
all cores on one tile, and sums come out the same whatever the number of cores.
"""

import copy
import os
import queue
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import numpy as np
import shapely
import torch
from mmdet.structures import DetDataSample
from mmengine.dataset import pseudo_collate
from mmengine.model import BaseModel

from mmext.core.processes import keep_freed_memory
from mmext.core.tokens import without_tokens
from mmext.det.caps import Caps
from mmext.det.dataset import CachedRasterDataset
from mmext.geo.io.geometry import apply_affine, mask_outline
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import is_url
from mmext.geo.stitching.merge import EDGE, as_detections, cut_by_scene, on_valid_pixels, reaching
from mmext.geo.stitching.tile_results import ROW, TileResults
from mmext.geo.tiling.windows import Tiling

from .detector import Detector, try_channels_last
from .tasks import Result, Task

_MOST_REPLICAS = 8  # They share one interpreter. More cores need more processes.
_REMOTE_READERS = 6


class Replicas:
    """``sharers`` is the number of processes that share this machine's cores."""

    def __init__(
        self, detector: Detector, sharers: int, channels: int, reads_remotely: bool
    ) -> None:
        self._detector, self._threads_before = detector, torch.get_num_threads()
        cores = min(self._threads_before, len(os.sched_getaffinity(0)) // sharers, _MOST_REPLICAS)
        self.count = max(1, cores) if detector.on_cpu else 1
        readers = 1 if detector.on_cpu else max(2, detector.tiles.workers)
        self.max_tasks = self.count + max(readers, _REMOTE_READERS * reads_remotely)

        torch.set_num_threads(1)
        if detector.on_cpu:
            try_channels_last(detector.model, channels)
        models = [detector.model, *(_sharing_weights(detector.model) for _ in range(1, self.count))]
        self._free = queue.SimpleQueue[tuple[BaseModel, Caps]]()
        for model in models:
            self._free.put((model, Caps(model, detector.score_thr, is_scored=False)))
        self._closing = threading.Event()
        self._last: tuple[Scene, CachedRasterDataset] | None = None
        device = torch.cuda.current_device() if torch.cuda.is_available() else None
        self._threads = ThreadPoolExecutor(self.max_tasks, 'mmext-task', _start_thread, (device,))
        keep_freed_memory()

    def close(self) -> None:
        self._closing.set()
        self._threads.shutdown(cancel_futures=True)
        torch.set_num_threads(self._threads_before)

    def submit(self, task: Task, scene: Scene) -> Future[Result]:
        # Not on a thread: building from a config switches MMEngine's scope for the whole process.
        if self._last is None or self._last[0] is not scene:
            self._last = scene, self._detector.tiles.dataset(scene, task.fit)
        return self._threads.submit(self._do, task, *self._last)

    def _do(self, task: Task, scene: Scene, dataset: CachedRasterDataset) -> Result:
        packed, faults = {}, list[str]()
        for tile in task.tiles:
            self._stop_if_closing()
            if faults and is_url(scene.path):  # Each further request would be retried for long.
                faults.append(faults[0])
                continue
            try:
                sample = dataset[tile]
            except OSError as error:
                faults.append(without_tokens(str(error)))
                continue
            if (valid := sample['data_samples'].get('valid_bits')) is None or valid.any():
                packed[tile] = sample
        detector, samples = self._detector, self._predict(list(packed.values()))
        rules = detector.tiles.tiling(scene), detector.score_thr, not detector.boxes_only
        results = [postprocess(s, tile, *rules) for tile, s in zip(packed, samples, strict=True)]
        return Result(TileResults.joined(results).to_bytes(), tuple(faults))

    def _predict(self, packed: list[dict]) -> list[DetDataSample]:
        # On a CPU, a larger batch only crowds the cache.
        size = 1 if self._detector.on_cpu else self._detector.tiles.batch_size
        samples: list[DetDataSample] = []
        model, caps = self._free.get()
        try:
            for start in range(0, len(packed), size):
                self._stop_if_closing()
                batch = pseudo_collate(packed[start : start + size])
                with torch.no_grad():
                    samples += caps.run(model.test_step, batch)
        finally:
            self._free.put((model, caps))
        return samples

    def _stop_if_closing(self) -> None:
        if self._closing.is_set():
            raise CancelledError


def _start_thread(device: int | None) -> None:
    """torch keeps both settings separately for each thread."""
    torch.set_num_threads(1)
    if device is not None:
        torch.cuda.set_device(device)


def _sharing_weights(model: BaseModel) -> BaseModel:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def postprocess(
    sample: DetDataSample, tile: int, tiling: Tiling, score_thr: float, with_outlines: bool
) -> TileResults:
    """A weak detection is left out unless it could be part of a strong one."""
    found, valid_bits = as_detections(sample.pred_instances), sample.get('valid_bits')
    col, row, width, height = sample.window
    boxes, is_strong = found.boxes, found.scores >= np.float32(score_thr)
    placed = boxes + np.tile((col, row), 2)
    cut = cut_by_scene(boxes, sample.window, sample.scene[1:], valid_bits)
    matters = is_strong | cut | reaching(placed, tiling.sole_part(tile), 2 * EDGE)
    kept = np.flatnonzero(
        matters & np.isfinite(boxes).all(axis=1) & on_valid_pixels(found, valid_bits)
    )

    rows, outlines = np.empty(len(kept), ROW), np.full(len(kept), None)
    for name, column in dict(box=boxes, score=found.scores, label=found.labels, cut=cut).items():
        rows[name] = column[kept]
    rows['tile'] = tile
    if with_outlines and 'masks' in sample.pred_instances:
        needed = (is_strong | cut | reaching(boxes, (0, 0, width, height), EDGE + 1))[kept]
        masks = sample.pred_instances.masks[kept[needed].tolist()].cpu().numpy()
        shapes = np.array([mask_outline(mask) for mask in masks], object)
        shapes = apply_affine(shapes, (1, 0, col, 0, 1, row))
        outlines[needed] = np.where(
            shapely.is_empty(shapes), np.array(None), shapely.to_wkb(shapely.buffer(shapes, 0))
        )
    return TileResults(rows, outlines)
