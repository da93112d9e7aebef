"""Keeps what the training scenes are like in each checkpoint, and holds a test's scenes to that."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from mmengine.hooks import Hook
from mmengine.runner import Runner

from .likeness import Doubt, Unlike, bands_like, doubt_of_values, size_like
from .reads_scenes import ReadsScenes
from .scenes.scene import Scene
from .trained_imagery import TrainedImagery, levels_of, sampled, stretch_in


class ImageryHook(Hook):
    """A run that trains or tests on tiles gets it."""

    def __init__(self) -> None:
        self.trained_on: Sequence[ReadsScenes] = ()
        self.tested_on: Sequence[ReadsScenes] = ()
        self._imagery: TrainedImagery | None = None

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._imagery = TrainedImagery.of(checkpoint.get('meta', {}))

    def before_train(self, runner: Runner) -> None:
        # Now, since the first save may be the one that a pre-emption leaves only seconds for.
        if runner.rank == 0:
            self._imagery = TrainedImagery.measure(self.trained_on)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self._imagery:
            self._imagery.put_into(checkpoint['meta'])

    def before_test(self, runner: Runner) -> None:
        if not (trained := self._imagery) or runner.rank:
            return
        for dataset in self.tested_on:
            found = (text for s in sampled(dataset) for text in _differences(s, dataset, trained))
            if text := next(found, None):
                runner.logger.warning(f'{text}. A test converts nothing, so its score may be low.')


def _differences(scene: Scene, dataset: ReadsScenes, trained: TrainedImagery) -> Iterator[str]:
    def worded(doubt: Doubt | None) -> list[str]:
        return [f'{scene.name} {doubt.text}'] if doubt else []

    try:
        if (bands := bands_like(scene, trained, False)[0]) and bands != list(scene.bands):
            yield f'{scene.name} is read as bands {list(scene.bands)}, but training suggests {bands}'
        yield from worded(size_like(scene, trained)[1])
        with suppress(OSError):  # The test reports it when it comes to it.
            stretch = stretch_in(dataset.pipeline)
            yield from worded(doubt_of_values(scene, levels_of(scene), trained, stretch))
    except Unlike as error:
        yield str(error)
