"""Small projects for ``mmext init``."""

from rasterio import Affine

from mmext.cli import main

from .scenes import TRANSFORM, write_labels, write_scene

SPOTS = [(x, y) for x in range(12, 90, 18) for y in range(12, 90, 18)]


def write_plots(root, shapes, kinds=None, side=96, **options):
    for n in range(5):
        place = dict(transform=TRANSFORM * Affine.translation(2 * side * n, 0))
        write_scene(root / f'plots/{n}.tif', side, side, seed=n, **options, **place)
        write_labels(root / f'plots/{n}.json', shapes, kinds, **place)


def mmext(*words):
    return main(list(map(str, words)))


def init(*flags, scenes=('plots',), labels='{dir}/{stem}.json', output='c.py'):
    given = ['--labels', labels] if labels else []
    return mmext('init', *scenes, *given, '-o', output, '--no-pretrained', *flags)


def said(capsys):
    return ' '.join(''.join(capsys.readouterr()).split())


def train_briefly(*options, name='c', epochs=2):
    brief = [f'train_cfg.max_epochs={epochs}', 'train_dataloader.num_workers=0']
    brief += ['train_dataloader.persistent_workers=False', 'resilience.hooks=False']
    assert mmext('train', f'{name}.py', '--cfg-options', *brief, *options) == 0
    return f'work_dirs/{name}/epoch_{epochs}.pth'
