"""Keeps what the training scenes are like in each checkpoint, and holds a test's scenes to that."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.det.input_check import (
    InputMismatch,
    InputWarning,
    check_values,
    matching_bands,
    matching_size,
)
from mmext.det.trained_imagery import TrainedImagery, levels_of, sampled
from mmext.det.transforms import stretch_of
from mmext.geo.io.encoding import UNSTATED, refuse_mixed
from mmext.geo.io.geometry import pixel_metres
from mmext.geo.io.resample import with_size
from mmext.geo.io.scene import Scene
from mmext.geo.io.view import View
from mmext.geo.tile_dataset import TileDataset


class ImageryHook(Hook):
    """A run that trains or tests on tiles gets it."""

    def __init__(self) -> None:
        self.trained_on: Sequence[TileDataset] = ()
        self.validated_on: Sequence[TileDataset] = ()
        self.tested_on: Sequence[TileDataset] = ()
        self._imagery: TrainedImagery | None = None

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._imagery = TrainedImagery.of(checkpoint.get('meta', {}))

    def _restore(self, *datasets: TileDataset) -> None:
        if self._imagery:
            for dataset in datasets:
                self._imagery.restore(stretch_of(dataset))

    def before_val(self, runner: Runner) -> None:
        self._restore(*self.validated_on)

    def before_train(self, runner: Runner) -> None:
        if not runner.iter:  # The weights that this run starts from will learn its own pixels.
            self._imagery = None
        self._restore(*self.trained_on)
        # Now, since the first save may be the one that a pre-emption leaves only seconds for.
        if runner.rank == 0:
            self._imagery = TrainedImagery.measure(self.trained_on)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self._imagery:
            self._imagery.put_into(checkpoint['meta'])

    def before_test(self, runner: Runner) -> None:
        if not (trained := self._imagery):
            return
        self._restore(*self.tested_on)
        for dataset in self.tested_on if trained.encoding != UNSTATED else ():
            encodings = {trained.encoding: 'the training imagery', **dataset.encodings}
            refuse_mixed(encodings, wanted=trained.encoding)
        for dataset in self.tested_on:
            for scene in sampled(dataset):
                _refuse_unconverted(scene, dataset.view, trained)
        for dataset in () if runner.rank else self.tested_on:
            found = (text for s in sampled(dataset) for text in _differences(s, dataset, trained))
            if text := next(found, None):
                runner.logger.warning(f'{text}. The score may be low for that reason.')


def _refuse_unconverted(scene: Scene, view: View, trained: TrainedImagery) -> None:
    """``predict`` would convert such a scene, so a score without that would not be its map's."""
    with suppress(InputMismatch):  # No conversion is certain, and a warning says so.
        bands, warning = matching_bands(scene, trained, bool(view.bands))
        if bands and warning and bands != list(scene.bands):
            raise ValueError(
                f'{scene.name} is read as bands {list(scene.bands)}, but the model was trained on its '
                f'{bands}: set test_dataloader.dataset.bands={bands}'
            )
        size, warning = matching_size(scene, trained)
        if size and warning and not (view.gsd or view.resolution):
            gsd = pixel_metres(with_size(scene.grid, *size))
            raise ValueError(
                f'{scene.name} {warning.text}: set test_dataloader.dataset.gsd={gsd:.2g}, or '
                f'{pixel_metres(scene.grid):g} to score it as it is'
            )


def _differences(scene: Scene, dataset: TileDataset, trained: TrainedImagery) -> Iterator[str]:
    def worded(warning: InputWarning | None) -> list[str]:
        return [f'{scene.name} {warning.text}'] if warning else []

    try:
        matching_bands(scene, trained, bool(dataset.view.bands))
        yield from worded(matching_size(scene, trained)[1])
        with suppress(OSError):  # The test reports it when it comes to it.
            stretch = stretch_of(dataset)
            yield from worded(check_values(scene, levels_of(scene), trained, stretch))
    except InputMismatch as error:
        yield str(error)
