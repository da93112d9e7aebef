import re

import pytest
from mmengine.config import Config
from mmengine.runner import Runner
from shapely import Point

from mmext.core.protocols import MeasuresBands
from mmext.demo import write_demo
from tests.support.forked import forked_output
from tests.support.mask_rcnn import STOCK_CONFIGS
from tests.support.ranks import ROOT
from tests.support.runs import build
from tests.support.scenes import write_labels, write_scene

pytestmark = pytest.mark.usefixtures('fresh_cache')


def one_step(runner):
    loop = runner.train_loop
    if isinstance(preprocessor := runner.model.data_preprocessor, MeasuresBands):
        preprocessor.measure_once(loop.dataloader.dataset)
    wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    losses = runner.model.train_step(next(iter(loop.dataloader)), wrapper)
    assert losses['loss'].isfinite()
    runner.model.eval()
    assert 'pred_instances' in runner.model.val_step(next(iter(runner.val_dataloader)))[0]


@pytest.mark.parametrize('path', sorted(ROOT.glob('configs/*.py')), ids=lambda path: path.stem)
@pytest.mark.slow
def test_config_builds(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv('URBAN_TREES', raising=False)
    write_demo(tmp_path / 'work_dirs/demo')
    for number, split in enumerate(['train'] * 6 + ['val']):
        scene = tmp_path / f'data/urban-trees/{split}/{number}.tif'
        write_scene(scene, 256, 256, count=4)
        write_labels(scene.with_suffix('.json'), [Point(40, 40), Point(200, 90)])
    runner = build(tmp_path / 'run', Config.fromfile(path).to_dict())
    assert 'GPUMemoryHook' in [type(hook).__name__ for hook in runner.hooks]
    if 'coco' not in path.stem:
        one_step(runner)


def test_the_readmes_lines_for_a_pure_python_config(tmp_path):
    (lines,) = re.findall(
        r'```python\n(from mmext .*?)```', (ROOT / 'README.md').read_text(), re.DOTALL
    )
    (tmp_path / 'pure.py').write_text(
        f"""{lines}
from mmengine.dataset import DefaultSampler
from torch.optim import SGD
from tests.support.toy import Numbered, ToyNet
model = dict(type=ToyNet)
numbers = dict(type=Numbered, size=8)
train_dataloader = dict(batch_size=2, sampler=dict(type=DefaultSampler), dataset=numbers)
train_cfg = dict(by_epoch=True, max_epochs=1)
optim_wrapper = dict(optimizer=dict(type=SGD, lr=0.01))
"""
    )
    words = tmp_path / 'pure.py', '--work-dir', tmp_path / 'run', '--resume'
    forked_output(STOCK_CONFIGS.parent / 'tools/train.py', *words)
    output = forked_output(
        '-m', 'mmext', 'train', *words, '--cfg-options', 'train_cfg.max_epochs=2'
    )
    assert 'now: train_cfg.max_epochs was 1 and is now 2.' in output
    assert 'The order of samples is exact' in output and (tmp_path / 'run/epoch_2.pth').exists()


def test_pure_python_config(tmp_path):
    write_scene(tmp_path / 'a.tif')
    (tmp_path / 'pure.py').write_text(
        f"""
from mmext import CachedRasterDataset, LoadRasterTile, TileSampler
loader = dict(batch_size=2, num_workers=0, sampler=dict(type=TileSampler), dataset=dict(
    type=CachedRasterDataset, scenes={str(tmp_path)!r}, tile_size=64,
    pipeline=[dict(type=LoadRasterTile), dict(type='mmdet.PackDetInputs')]))
"""
    )
    loader = Runner.build_dataloader(Config.fromfile(tmp_path / 'pure.py').loader, seed=0)
    assert next(iter(loader))['inputs'][0].shape == (3, 64, 64)
