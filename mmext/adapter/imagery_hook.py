"""Keeps what the training scenes are like in checkpoints, and checks a test's scenes by it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.adapter.input_check import InputMismatch, check_values, matching_bands, matching_size
from mmext.adapter.trained_imagery import TrainedImagery, levels_of, restore_stretch, sampled
from mmext.adapter.transforms import stretch_of
from mmext.geo.base_dataset import BaseTileDataset
from mmext.geo.io.encoding import UNSTATED, refuse_mixed
from mmext.geo.io.geometry import pixel_metres
from mmext.geo.io.resample import with_size
from mmext.geo.io.scene import Scene
from mmext.geo.io.view import View


class ImageryHook(Hook):
    """Is added to every run that trains or tests on tiles."""

    def __init__(self) -> None:
        self.datasets: dict[str, Sequence[BaseTileDataset]] = {}  # By mode.
        self._imagery: TrainedImagery | None = None
        self._is_loaded = False  # The weights are a checkpoint's, which may lack the record.

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._imagery = TrainedImagery.of(checkpoint.get('meta', {}))
        self._is_loaded = True

    def _restore(self, mode: str) -> Sequence[BaseTileDataset]:
        """Returns the mode's datasets, set to stretch their scenes as in training."""
        datasets = self.datasets.get(mode, ())
        for dataset in datasets if self._is_loaded else ():
            restore_stretch(stretch_of(dataset), self._imagery)
        return datasets

    def before_val(self, runner: Runner) -> None:
        self._restore('val')

    def before_train(self, runner: Runner) -> None:
        if not runner.iter:  # Drop the record that came with load_from: this run has other data.
            self._imagery, self._is_loaded = None, False
        datasets = self._restore('train')
        # Now, since the first save may be the one that a pre-emption leaves only seconds for.
        if runner.rank == 0:
            self._imagery = TrainedImagery.measure(datasets)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self._imagery:
            self._imagery.put_into(checkpoint['meta'])

    def before_test(self, runner: Runner) -> None:
        datasets = self._restore('test')
        if not (trained := self._imagery):
            return
        for dataset in datasets if trained.encoding != UNSTATED else ():
            encodings = {trained.encoding: 'the training imagery', **dataset.encodings}
            refuse_mixed(encodings, wanted=trained.encoding)
        for dataset in datasets:
            for scene in sampled(dataset):
                _refuse_unconverted(scene, dataset.view, trained)
        for dataset in () if runner.rank else datasets:
            found = (text for s in sampled(dataset) for text in _differences(s, dataset, trained))
            if text := next(found, None):
                runner.logger.warning(f'{text}. The score may be low for that reason.')


def _refuse_unconverted(scene: Scene, view: View, trained: TrainedImagery) -> None:
    """``predict`` would convert such a scene, so a score of it unconverted would mislead."""
    with suppress(InputMismatch):  # No conversion is certain, and a warning says so.
        bands, warning = matching_bands(scene, trained, bool(view.bands))
        if bands and warning and bands != list(scene.bands):
            raise ValueError(
                f'{scene.name} is read as bands {list(scene.bands)}, but the model was trained on '
                f'its {bands}: set test_dataloader.dataset.bands={bands}'
            )
        size, warning = matching_size(scene, trained)
        if size and warning and not (view.gsd or view.resolution):
            gsd = pixel_metres(with_size(scene.grid, *size))
            raise ValueError(
                f'{scene.name} {warning.text}: set test_dataloader.dataset.gsd={gsd:.2g}, or '
                f'{pixel_metres(scene.grid):g} to score it as it is'
            )


def _differences(scene: Scene, dataset: BaseTileDataset, trained: TrainedImagery) -> Iterator[str]:
    try:
        matching_bands(scene, trained, bool(dataset.view.bands))
        if warning := matching_size(scene, trained)[1]:
            yield f'{scene.name} {warning.text}'
        with suppress(OSError):  # The test reports a damaged scene when it reads it.
            if warning := check_values(scene, levels_of(scene), trained, stretch_of(dataset)):
                yield f'{scene.name} {warning.text}'
    except InputMismatch as error:
        yield str(error)
