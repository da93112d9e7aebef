"""Runs tasks on threads, so that some read their tiles while others use the model.

A GPU has one replica of the model. On the CPU each core has its own replica. That is faster than
all cores on one tile, and sums come out the same whatever the number of cores.
"""

import copy
import os
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import torch
from mmengine.dataset import pseudo_collate
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement

from mmext.core.processes import keep_freed_memory
from mmext.geo.io.scene import Scene

from .scene_tiles import SceneTiles
from .tasks import Result, Task
from .trained_model import TestStep, TrainedModel

_MOST_REPLICAS = 8  # They share one interpreter. More cores need more processes.
_REMOTE_READERS = 6


class Replicas:
    """``sharers`` is the number of processes that share this machine's cores."""

    def __init__(
        self, trained: TrainedModel, sharers: int, channels: int, reads_remotely: bool
    ) -> None:
        self._trained, self._threads_before = trained, torch.get_num_threads()
        cores = min(self._threads_before, len(os.sched_getaffinity(0)) // sharers, _MOST_REPLICAS)
        self.count = max(1, cores) if trained.on_cpu else 1
        readers = 1 if trained.on_cpu else max(2, trained.tiles.workers)
        self.max_tasks = self.count + max(readers, _REMOTE_READERS * reads_remotely)

        torch.set_num_threads(1)
        if trained.on_cpu:
            trained.try_channels_last(channels)
        models = [trained.model, *(_sharing_weights(trained.model) for _ in range(1, self.count))]
        self._free = queue.SimpleQueue[TestStep]()
        for model in models:
            self._free.put(trained.step_of(model))
        self._closing = threading.Event()
        self._last: SceneTiles | None = None
        device = torch.cuda.current_device() if torch.cuda.is_available() else None
        self._threads = ThreadPoolExecutor(self.max_tasks, 'mmext-task', _start_thread, (device,))
        keep_freed_memory()

    def close(self) -> None:
        self._closing.set()
        self._threads.shutdown(cancel_futures=True)
        torch.set_num_threads(self._threads_before)

    def submit(self, task: Task, scene: Scene) -> Future[Result]:
        # Not on a thread: building from a config switches MMEngine's scope for the whole process.
        if self._last is None or self._last.scene is not scene:
            self._last = SceneTiles(self._trained.tiles, scene, task.fit)
        return self._threads.submit(self._do, task, self._last)

    def _do(self, task: Task, tiles: SceneTiles) -> Result:
        numbers, packed, faults = [], [], list[tuple[int, str]]()
        for tile in task.tiles:
            self._stop_if_closing()
            if sample := tiles.load(tile, faults):
                numbers.append(tile)
                packed.append(sample)
        samples = zip(numbers, self._predict(packed), strict=True)
        return Result(self._trained.postprocess(samples, tiles.tiling), faults)

    def _predict(self, packed: list[dict]) -> Iterator[BaseDataElement]:
        """Empties ``packed`` batch by batch: the model puts large results into those samples."""
        # On a CPU, a larger batch only crowds the cache.
        size = 1 if self._trained.on_cpu else self._trained.tiles.batch_size
        while batch := packed[:size]:
            del packed[:size]
            step = self._free.get()
            try:
                self._stop_if_closing()
                with torch.no_grad():
                    samples = step(pseudo_collate(batch))
            finally:
                self._free.put(step)
            yield from samples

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
