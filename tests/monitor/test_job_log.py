"""A job that stops, crashes and resumes leaves one record."""

import json
import os
import struct

import pytest

from mmext.cli import main
from mmext.core.errors import JobStopped
from mmext.monitor.records import record_files
from mmext.monitor.records.run_records import RunRecords
from tests.engine.jobs import EPOCHS, job, outcomes, report, saving, train, with_validation
from tests.support.faults import fault, in_step, with_faults
from tests.support.ranks import run_ranks
from tests.support.runs import On, build

STOP, KILL = fault('signal_rank', 15, name='SIGTERM'), fault('signal_rank', 29, name='SIGKILL')
VARIABLES = dict(
    MLFLOW_ALLOW_FILE_STORE='true', MLFLOW_DISABLE_TELEMETRY='true', WANDB_ERROR_REPORTING='false'
)


def logging_to(backend, **options):
    config = saving(with_validation(job(EPOCHS, resume=True), 1), interval=1)
    config['default_hooks']['logger'] = dict(type='LoggerHook', interval=1)
    backends = [dict(type=backend, **options)]
    return config | dict(visualizer=dict(type='Visualizer', vis_backends=backends))


def stop(rank, folder, config):
    with pytest.raises(JobStopped):
        train(rank, folder, with_faults(config, STOP))


def in_three_runs(folder, config):
    """The second loses steps 25 to 29."""
    run_ranks(stop, 1, folder, config)
    flush = On(before_train_iter=flush_tensorboard)
    assert outcomes(train, folder, with_faults(config, KILL), [flush], ranks=1) == [None]
    run_ranks(train, 1, folder, config)


def flush_tensorboard(runner, **_):
    if backend := runner.visualizer.get_backend('TensorboardVisBackend'):
        backend.experiment.flush()


def test_analyze_logs_and_the_report_show_the_whole_job(tmp_path):
    in_three_runs(tmp_path, logging_to('LocalVisBackend'))
    last = max(tmp_path.glob('*/vis_data'))
    for file in (last / 'scalars.json', last / f'{last.parent.name}.json'):
        lines = list(map(json.loads, file.read_text().splitlines()))
        assert [line['step'] for line in lines if 'loss' in line] == list(range(1, 37))
        assert [line['step'] for line in lines if 'toy/loss' in line] == [1, 2, 3]

    records = RunRecords.load(tmp_path)
    assert [r['step'] for r in records.curve if 'loss' in r] == list(range(1, 37))
    assert [r['step'] for stretch in records.undone for r in stretch] == [25, 26, 27, 28, 29]
    seconds = report(tmp_path)['goodput']
    assert 0 < seconds['kept'] < seconds['running'] < seconds['wall']
    assert main(['report', str(tmp_path), '-o', str(tmp_path / 'page.html')]) == 0
    page = (tmp_path / 'page.html').read_text()
    assert page.index('steps that were kept') < page.index('Status') < page.index('<h2>Loss')
    assert '<h2>Scores' in page


def test_a_fresh_start_begins_a_new_record(tmp_path):
    run_ranks(stop, 1, tmp_path, logging_to('LocalVisBackend'))
    run_ranks(train, 1, tmp_path, logging_to('LocalVisBackend') | dict(resume=False))
    lines = (max(tmp_path.glob('*/vis_data')) / 'scalars.json').read_text().splitlines()
    assert len(lines) == 36 + 3


def test_tensorboard_has_one_run_and_each_step_once(tmp_path):
    events = pytest.importorskip('tensorboard.backend.event_processing.event_accumulator')
    in_three_runs(tmp_path, logging_to('TensorboardVisBackend'))
    (folder,) = {file.parent for file in tmp_path.rglob('events.out*')}
    points = events.EventAccumulator(str(folder)).Reload().Scalars('loss')
    assert [point.step for point in points] == list(range(1, 37))


@pytest.mark.stack
@pytest.mark.slow
def test_mlflow_has_one_run_which_is_not_finished_before_it_is(tmp_path, monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    mlflow = pytest.importorskip('mlflow')
    uri = (tmp_path / 'mlruns').as_uri()
    config = logging_to('MLflowVisBackend', tracking_uri=uri, run_name='mine')

    def the_run():
        client = mlflow.MlflowClient(uri)
        (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
        return run.info.status, {m.step for m in client.get_metric_history(run.info.run_id, 'loss')}

    run_ranks(with_variables, 1, stop, tmp_path / 'run', config)
    assert the_run() == ('KILLED', set(range(1, 17)))
    failing = with_faults(config, fault('fail', 20))
    assert 'broken' in outcomes(with_variables, train, tmp_path / 'run', failing, ranks=1)[0]
    assert the_run()[0] == 'FAILED'
    run_ranks(with_variables, 1, train, tmp_path / 'run', config)
    assert the_run() == ('FINISHED', set(range(1, 37)))


def with_variables(rank, function, *args):
    os.environ.update(VARIABLES)
    os.chdir(args[0].parent)  # W&B's backend uploads all code below this folder.
    return function(rank, *args)


def exit_codes(folder):
    """Of each part of an offline run. Its file is a log of LevelDB's, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(folder.rglob('*.wandb'), key=lambda file: file.stat().st_mtime):
        content, place, record, codes = file.read_bytes(), 7, b'', []
        while (place := place + (room := -place % 2**15) * (room < 7)) < len(content):
            size, kind = struct.unpack_from('<HB', content, place + 4)
            record, place = record + content[place + 7 : place + 7 + size], place + 7 + size
            if kind in (1, 4):  # A whole record, or the last part of one.
                parsed, record = Record.FromString(record), b''
                codes += [parsed.exit.exit_code] * parsed.HasField('exit')
        yield file.stem, codes


@pytest.mark.stack
@pytest.mark.slow
def test_wandb_has_one_run_which_is_not_finished_before_it_is(tmp_path):
    pytest.importorskip('wandb')
    config = logging_to('WandbVisBackend', init_kwargs=dict(mode='offline'))
    run_ranks(with_variables, 1, stop, tmp_path / 'run', config)
    run_ranks(with_variables, 1, train, tmp_path / 'run', config)
    (first, stopped), (second, finished) = exit_codes(tmp_path)
    assert first == second and (stopped, finished) == ([1], [0])


def test_each_finding_is_read_once(tmp_path, monkeypatch):
    parsed, parse = [], record_files._parse
    monkeypatch.setattr(record_files, '_parse', lambda *args: parsed.append(args) or parse(*args))
    config = with_faults(saving(job(EPOCHS)), *(in_step('with_nan', n) for n in range(1, 36, 2)))
    often = On(after_train_iter=lambda runner, **_: runner.monitor.status.publish_findings())
    build(tmp_path, config, [often]).train()
    assert sum('findings' in path.name for _, path in parsed) == 18
