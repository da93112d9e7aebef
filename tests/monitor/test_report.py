import json
import shutil
from pathlib import Path

import pytest
import torch

from mmext.cli import main
from mmext.cli.report import write_report
from mmext.core.sizes import GIB
from mmext.demo import add_faults, write_demo
from mmext.monitor.records import record_files
from mmext.monitor.report.plots import PLOTS
from tests.support.detectors import detector_config
from tests.support.runs import On, build

# Written by the first release. They must open in every later one, so never edit them.
FORMAT_1 = Path(__file__).parent / 'format_1'


def report(capsys, *words):
    assert main(['report', *map(str, words)]) == 0
    return capsys.readouterr().out.strip()


def test_records_of_format_1_open_whole(tmp_path, capsys):
    answer = json.loads(report(capsys, FORMAT_1, '--json'))
    assert [(f['kind'], f['rank']) for f in answer['findings']] == [('val_peak', 1)]
    assert answer['phases'].keys() == {'0', '1'} and answer['phases']['1']['compute'] > 0
    assert answer['peaks'][0]['peak'] == 5 * GIB
    page = Path(report(capsys, FORMAT_1, '-o', tmp_path / 'new/page.html')).read_text()
    assert page.count('<img') == len(PLOTS) and page.index('val_peak') < page.index('<img')
    assert 'http' not in page.replace('base64,', '\0').split('\0')[0] and '<script' not in page


def test_latest_run_and_a_half_written_line(tmp_path, capsys):
    (run,) = FORMAT_1.iterdir()
    shutil.copytree(run, tmp_path / '20200101_000000')
    latest = shutil.copytree(run, tmp_path / '20990101_000000')
    for path in latest.glob('mmext/*'):
        path.write_bytes(path.read_bytes() + b'{"format":1,"rank":0,"ti')
    answer, whole = (json.loads(report(capsys, d, '--json')) for d in (tmp_path, FORMAT_1))
    assert answer == whole | dict(log_dir=str(latest))
    assert report(capsys, tmp_path) == str(latest / 'report.html')


def test_crashed_run_shows_file_names_as_text(tmp_path, capsys, probe):
    name = '<script>alert(1)</script>$x$.tif'

    def fail(runner, batch_idx, data_batch):
        data_batch['data_samples'][0].set_metainfo(dict(img_path=name))
        if runner.iter == 2:
            runner.model.forward = lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)

    hooks = [
        dict(type='GPUMemoryHook', interval=1),
        dict(type='OOMReportHook'),
        dict(type='PhaseTimerHook'),
    ]
    with pytest.raises(RuntimeError):
        build(
            tmp_path, detector_config(custom_hooks=hooks), [On('HIGHEST', before_train_iter=fail)]
        ).train()
    capsys.readouterr()
    page = Path(report(capsys, tmp_path)).read_text()
    assert '<script' not in page and page.count('&lt;script&gt;alert(1)') == 2
    assert 'ran out of host memory in train step 3' in page and 'Time by phase' in page


def test_thinning_keeps_the_peak(tmp_path):
    for step in range(3000):
        record = record_files.stamp(dict(mode='train', step=step, peak=9 if step == 1234 else 1), 0)
        record_files.append(record_files.record_file(tmp_path, 'gpu_memory', 0), record)
    kept = record_files.read(tmp_path, 'gpu_memory', most=50)[0]
    assert len(kept) <= 51 and 1234 in [r['step'] for r in kept] and kept[-1]['step'] == 2999


def test_no_records_and_records_from_the_future(tmp_path, capsys):
    assert main(['report', str(tmp_path)]) == 2
    assert 'has no records of a run' in capsys.readouterr().err
    record_files.append(
        record_files.record_file(tmp_path / 'run/mmext', 'phases', 0), dict(format=2)
    )
    assert main(['report', str(tmp_path)]) == 2
    assert 'is in format 2' in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.usefixtures('fresh_cache')
def test_the_page_of_the_demo_tells_its_story(tmp_path):
    config = add_faults(write_demo(tmp_path, epochs=1))
    words = ['train', str(config), '--work-dir', str(tmp_path), '--cfg-options']
    words += ['train_dataloader.num_workers=0', 'train_dataloader.persistent_workers=False']
    words += ['train_dataloader.sampler.dataset_ratio=[1,4]']
    assert main(words) == 143 and main([*words, '--resume']) == 0
    page = write_report(tmp_path).read_text()
    story = page[page.index('Status: finished') : page.index('<h2>Findings')]
    assert all(
        f'<td>{kind}</td>' in story for kind in ('bad_sample', 'non_finite', 'stopped', 'resumed')
    )
    assert (
        '<td>data/broken/half_downloaded.tif cannot be loaded' in story and 'OSError' not in story
    )
    assert '<summary>Details</summary>' in page
