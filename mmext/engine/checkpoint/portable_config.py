"""Lets mmdet's ``init_detector`` and ``DetInferencer`` use a run's files where mmext is absent.

They read the config that MMEngine copies into the work folder and into each checkpoint. That copy
gets a last paragraph, which runs only without mmext and puts mmdet's classes in the place of ours.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.compat.datasets import leaf_configs
from mmext.data.shared.shared_dataset import unshared

_OPENING = """
# For mmdet's init_detector and DetInferencer, on a machine that does not have mmext.
if not __import__('importlib.util').util.find_spec('mmext'):
"""
_IMAGERY = 'mmext_imagery'  # In a checkpoint's meta.
_REFUSAL = (
    'This model needs mmext, since it was not trained on plain 8-bit colour images, and mmdet '
    'alone would read or normalise its imagery wrongly: install mmext.'
)


class PortableConfigHook(Hook):
    priority = 'LOWEST'  # By then the checkpoint says what imagery it was trained on.

    def __init__(self) -> None:
        self.copies: set[Path] = set()  # The files in which the runner has dumped its config.
        self._ending = ''

    def add_copy(self, copy: Path) -> None:
        if copy not in self.copies and copy.suffix == '.py' and copy.is_file():
            self.copies.add(copy)
            copy.write_text(copy.read_text('utf-8') + self._ending, 'utf-8')

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        # A test, or a job that had already finished, saves nothing.
        if _IMAGERY in checkpoint.get('meta', {}):
            self.complete_copies(runner.cfg, checkpoint)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self.complete_copies(runner.cfg, checkpoint)
        checkpoint['meta']['cfg'] += self._ending
        # DetInferencer prefers this one, which a resume would leave at the first run's config.
        checkpoint['message_hub']['runtime_info']['cfg'] = checkpoint['meta']['cfg']

    def complete_copies(self, config: Config, checkpoint: Mapping | None = None) -> None:
        lines = list(_stand_ins(config, checkpoint))
        ending = _OPENING + ''.join(f'    {line}\n' for line in lines) if lines else ''
        for copy in self.copies if ending != self._ending else ():
            if copy.is_file():
                text = copy.read_text('utf-8').removesuffix(self._ending)
                copy.write_text(text + ending, 'utf-8')
        self._ending = ending


def _stand_ins(config: Config, checkpoint: Mapping | None) -> Iterator[str]:
    values = config.to_dict()
    options = values.get('custom_imports') or {}
    modules = (
        [options['imports']] if isinstance(options.get('imports'), str) else options.get('imports')
    )
    if modules:
        others = [name for name in modules if name.partition('.')[0] != 'mmext']
        yield f"custom_imports['imports'] = {others!r}"

    model, loader = values.get('model'), values.get('test_dataloader')
    preprocessor = model.get('data_preprocessor') if isinstance(model, dict) else None
    dataset = loader.get('dataset') if isinstance(loader, dict) else None
    plain = unshared(dataset) if isinstance(dataset, dict) else {}
    tiles = [part for part in leaf_configs(dict(plain)) if _is(part, 'CachedRasterDataset')]
    if (tiles or _is(preprocessor, 'BandPreprocessor')) and checkpoint:
        imagery = checkpoint['meta'].get(_IMAGERY)
        if not imagery or not _is_plain_colour(imagery):
            yield f'raise ImportError({_REFUSAL!r})'
            return
        if tiles:
            plain = _images_instead(tiles[0], checkpoint['meta'].get('dataset_meta'))
        if preprocessor and 'data_preprocessor.band_mean' in checkpoint['state_dict']:
            stock = _stock_preprocessor(preprocessor, checkpoint['state_dict'])
            yield f"model['data_preprocessor'] = {stock!r}"
    if dataset and plain != dataset:
        yield f"test_dataloader['dataset'] = {plain!r}"


def _is(options: object, name: str) -> bool:
    kind = options.get('type') if isinstance(options, Mapping) else None
    return getattr(kind, '__name__', str(kind).rpartition('.')[2]) == name


def _is_plain_colour(imagery: Mapping) -> bool:
    """Whether OpenCV reads such a file as ``LoadRasterTile`` does."""
    is_bgr = len(imagery['bands']) == 3 and imagery['colours'] == ['blue', 'green', 'red']
    return is_bgr and imagery['dtypes'] == ['uint8'] and not imagery['stretched']


def _images_instead(tiles: Mapping, metainfo: Mapping | list | None) -> dict:
    # mmdet's heads need the scale_factor that only a Resize sets.
    pipeline = [dict(type='LoadImageFromFile'), dict(type='Resize', scale_factor=1.0)]
    pipeline += [each for each in tiles.get('pipeline', ()) if not _is(each, 'LoadRasterTile')]
    classes = dict(classes=tuple(metainfo['classes'])) if isinstance(metainfo, Mapping) else None
    return dict(type='CocoDataset', metainfo=classes, pipeline=pipeline)


def _stock_preprocessor(options: Mapping, weights: Mapping) -> dict:
    # mmdet's has them in the order that the channels have after bgr_to_rgb.
    step = -1 if options.get('bgr_to_rgb') else 1
    measured = {key: weights[f'data_preprocessor.band_{key}'].tolist() for key in ('mean', 'std')}
    kept = {key: value for key, value in options.items() if key != 'channels'}
    return kept | dict(type='DetDataPreprocessor') | {k: v[::step] for k, v in measured.items()}
