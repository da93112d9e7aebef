"""SharedDataset against the stock classes, with real ranks, kills and files."""

import copy
import json
import os
import pickle
import random
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from mmdet.datasets import CocoDataset
from mmengine.dataset import BaseDataset
from mmengine.dist import barrier, get_rank
from mmengine.logging import MMLogger
from mmengine.registry import DATASETS, init_default_scope
from torch.utils.data import DataLoader

import mmext
from mmext.data.shared import stored_index
from mmext.data.shared.shared_dataset import unshared
from tests.support.coco import write_album
from tests.support.ranks import run_ranks, started, wait_until
from tests.support.runs import build, plain_config


class Listed(BaseDataset):
    """A record for each line of its file. Whoever parses the file signs ``ann_file + '.read'``."""

    def __init__(self, ann_file, quirk=None, **options):
        self.quirk = quirk
        super().__init__(str(ann_file), **options)

    def load_data_list(self):
        with open(f'{self.ann_file}.read', 'a') as signatures:
            print(os.getpid(), file=signatures)
        lines = Path(self.ann_file).read_text().splitlines()
        self.longest = max(lines, key=len)
        return [dict(line=line) for line in (self.quirk(self, lines) if self.quirk else lines)]

    def prepare_data(self, index):
        return dict(self.get_data_info(index), inputs=torch.ones(3, 8, 8))


@pytest.fixture
def listing(tmp_path):
    path = tmp_path / 'data/lines.txt'
    path.parent.mkdir()
    path.write_text('a\nbb\nc\nd\n')
    Path(f'{path}.read').touch()
    return path


def readers(listing):
    return [int(pid) for pid in Path(f'{listing}.read').read_text().split()]


def shared(listing, index_dir=None, **options):
    return mmext.SharedDataset(dict(type=Listed, ann_file=listing, **options), index_dir)


def lines_of(dataset):
    return [dataset[i]['line'] for i in range(len(dataset))]


def mapped_inodes():
    maps = [line.split() for line in Path('/proc/self/maps').read_text().splitlines()]
    return {(words[4], words[1]) for words in maps if 'mmext-index' in ' '.join(words[5:])}


def seen(dataset):
    samples = []
    for index in range(len(dataset)):
        np.random.seed(index)
        random.seed(index)
        sample = dataset[index]
        facts = sample['data_samples']
        samples.append((sample['inputs'].tolist(), facts.gt_instances.bboxes.tensor.tolist()))
    return type(dataset), dataset.metainfo, samples, dataset.get_data_info(1)


def mosaic(album):
    steps = [dict(type='Mosaic', img_scale=(32, 32)), album['pipeline'][-1]]
    inner = album | dict(pipeline=album['pipeline'][:2])
    return dict(type='MultiImageMixDataset', dataset=inner, pipeline=steps)


WRAPPINGS = dict(
    plain=lambda album: album,
    subset=lambda album: album | dict(indices=[5, 2, 2], filter_cfg=dict(min_size=8)),
    unserialized=lambda album: album | dict(serialize_data=False),
    concat=lambda album: dict(type='ConcatDataset', datasets=[album, album | dict(indices=3)]),
    repeat=lambda album: dict(type='RepeatDataset', dataset=album, times=2),
    balanced=lambda album: dict(type='ClassBalancedDataset', dataset=album, oversample_thr=2.0),
    mosaic=mosaic,
)


@pytest.mark.parametrize('wrap', WRAPPINGS.values(), ids=WRAPPINGS)
def test_same_class_and_samples_inside_or_outside_any_wrapper(tmp_path, wrap, log):
    init_default_scope('mmdet')
    album = write_album(tmp_path / 'album', 8)
    config = wrap(album)
    expected = seen(DATASETS.build(config))
    for _ in range(2):
        outside = dict(type='SharedDataset', dataset=config, index_dir=tmp_path / 'index')
        assert seen(DATASETS.build(outside)) == expected
    assert 'CocoDataset starts from' in log() and 'for itself' not in log()
    inside = dict(type='RepeatDataset', dataset=dict(type='SharedDataset', dataset=album), times=2)
    assert seen(DATASETS.build(inside)) == seen(DATASETS.build(unshared(inside)))
    assert unshared(inside)['dataset'] == album


def test_it_has_every_attribute_of_the_stock_dataset(tmp_path):
    init_default_scope('mmdet')
    album = write_album(tmp_path, 8)
    stock, ours = DATASETS.build(album), mmext.SharedDataset(album)
    assert isinstance(ours, CocoDataset) and vars(ours).keys() == vars(stock).keys()
    assert (ours.cat_ids, ours.cat_img_map) == (stock.cat_ids, stock.cat_img_map)
    assert not ours.data_bytes.flags.writeable and '__setattr__' not in vars(BaseDataset)
    for derived in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert seen(derived) == seen(stock)
    for indices in (3, -3, [4, 1]):
        assert seen(ours.get_subset(indices)) == seen(stock.get_subset(indices))


def test_lazy_init_reads_nothing_until_it_must(listing):
    config = dict(type=Listed, ann_file=listing, metainfo=dict(classes=['a']))
    lazy = mmext.SharedDataset(config, lazy_init=True)
    assert lazy.metainfo == dict(classes=['a']) and not readers(listing)
    assert len(lazy) == 4 and readers(listing) != [os.getpid()]
    assert not mmext.SharedDataset(Listed(listing, lazy_init=True)).data_bytes.flags.writeable


class OwnConstructor(Listed):
    def __init__(self, ann_file):  # As mmseg's datasets do, it skips BaseDataset's.
        self.ann_file, self.quirk, self._indices = ann_file, None, None
        self.serialize_data = self.test_mode = True
        self.full_init()


def test_dataset_that_skips_its_base_constructor(listing):
    dataset = mmext.SharedDataset(dict(type=OwnConstructor, ann_file=listing))
    assert dataset.longest == 'bb' and os.getpid() not in readers(listing)


def worker_maps(batch):
    return [sample['line'] for sample in batch], mapped_inodes()


def load_on_rank(rank, listing):
    time.sleep(0.3 * (rank == 2))  # It comes once the others are done.
    dataset = shared(listing)
    barrier()
    found = [mapped_inodes()]
    for method in ('fork', 'spawn')[: 2 if rank == 1 else 1]:
        options = dict(num_workers=1, collate_fn=worker_maps, multiprocessing_context=method)
        ((lines, inodes),) = DataLoader(dataset, 4, timeout=60, **options)
        assert lines == ['a', 'bb', 'c', 'd']
        found.append(inodes)
    return os.getpid(), found


@pytest.mark.slow
def test_one_process_parses_and_all_ranks_and_workers_map_one_read_only_copy(listing):
    pids, found = zip(*run_ranks(load_on_rank, 3, listing), strict=True)
    (reader,) = readers(listing)
    assert reader not in pids and not psutil.pid_exists(reader)
    ((_, permissions),) = first = found[0][0]
    assert permissions == 'r--s' and all(inodes == first for rank in found for inodes in rank)


def train(rank, listing, share):
    config = plain_config([], runner_type='ResilientRunner', resilience=dict(share_datasets=share))
    config['train_dataloader']['dataset'] = dict(type=Listed, ann_file=str(listing))
    config['val_dataloader']['dataset'] = dict(type=Listed, ann_file=str(listing), test_mode=True)
    build(listing.parent.parent / 'work', config).train()


@pytest.mark.parametrize(('share', 'parses'), [(True, 2), (False, 4)])
def test_the_runner_shares_by_itself(listing, share, parses):
    run_ranks(train, 2, listing, share)
    assert len(readers(listing)) == parses


def by_rank(dataset, lines):
    barrier()
    return lines[get_rank() :: 2]


def at_random(dataset, lines):
    return [lines[i] for i in np.random.permutation(len(lines))]


def with_a_handle(dataset, lines):
    dataset.handle = open(dataset.ann_file)  # noqa: SIM115
    return lines


def onto_the_class(dataset, lines):
    Listed.last = lines[-1]
    return lines


def both_ways(rank, listing):
    results = []
    for quirk in (by_rank, at_random, with_a_handle, onto_the_class, lambda _, lines: lines):
        for make in (shared, Listed):
            np.random.seed(rank)
            dataset = make(listing, quirk=quirk)
            handle, on_class = hasattr(dataset, 'handle'), hasattr(Listed, 'last')
            results.append((lines_of(dataset), np.random.rand(), handle, on_class))
    return results


def test_what_cannot_be_shared_is_read_by_each_rank_as_before(listing):
    for results in run_ranks(both_ways, 2, listing):
        assert results[::2] == results[1::2]


def test_index_that_depends_on_the_rank_is_not_stored_by_a_single_process(listing, tmp_path, log):
    shared(listing, tmp_path / 'index', quirk=by_rank)
    assert 'asks about the ranks' in log() and not list((tmp_path / 'index').iterdir())


def warn(dataset, lines):
    MMLogger.get_current_instance().warning('line 3 is odd')
    return lines


def test_the_builders_log_is_repeated_at_every_start(listing, tmp_path, log):
    for _ in range(2):
        shared(listing, tmp_path / 'index', quirk=warn)
    assert log().count('line 3 is odd') == 2 and len(readers(listing)) == 1


def refuse(dataset, lines):
    raise KeyError('no such class')


def die(dataset, lines):
    os.kill(os.getpid(), signal.SIGKILL)


def build_with(rank, listing, quirk):
    return lines_of(shared(listing, listing.parent.parent / 'index', quirk=quirk))


@pytest.mark.parametrize(
    ('quirk', 'message'), [(refuse, "KeyError: 'no such class'"), (die, 'was killed by SIGKILL')]
)
def test_builder_that_fails_or_dies_gives_every_rank_the_error(listing, tmp_path, quirk, message):
    with started(build_with, 2, listing, quirk) as job:
        outcomes = job.outcomes()
    assert all(not returned and message in text for returned, text in outcomes)
    assert not list((tmp_path / 'index').iterdir())


def stall_the_first(dataset, lines):
    time.sleep(60 * (len(readers(dataset.ann_file)) == 1))
    return lines


def rank_1_first(rank, listing):
    if rank == 0:
        wait_until(lambda: readers(listing))
        (listing.parent / 'waiting').touch()
    lines = lines_of(shared(listing, quirk=stall_the_first))
    (listing.parent / 'lines').write_text(' '.join(lines))


def test_another_rank_takes_over_from_one_that_is_killed(listing):
    with started(rank_1_first, 2, listing) as job:
        wait_until((listing.parent / 'waiting').exists)
        time.sleep(0.3)
        builder = psutil.Process(readers(listing)[0])
        job.processes[1].kill()
        result = listing.parent / 'lines'
        assert wait_until(lambda: result.exists() and result.read_text(), 30) == 'a bb c d'
        assert not builder.is_running() or builder.status() == psutil.STATUS_ZOMBIE


def test_stored_index_is_rebuilt_when_files_or_options_change(listing, tmp_path, log):
    folder = tmp_path / 'index'
    assert lines_of(shared(listing, folder)) == lines_of(shared(listing, folder))
    assert len(readers(listing)) == 1
    assert lines_of(shared(listing, folder, indices=2)) == ['a', 'bb']
    # Another pipeline needs no other index.
    shared(listing, folder, pipeline=[dict])
    assert len(readers(listing)) == 2

    before = listing.stat()
    time.sleep(0.02)
    listing.write_text('x\nyy\nz\nw\n')
    os.utime(listing, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert lines_of(shared(listing, folder)) == ['x', 'yy', 'z', 'w']
    assert f'{listing} has changed' in log() and len(list(folder.iterdir())) == 2


def from_other_files(dataset, lines):
    return [path.read_text() for path in sorted(Path(dataset.ann_file).parent.glob('more/*'))]


def test_files_that_no_option_names_are_watched_too(listing, tmp_path):
    more = listing.parent / 'more'
    more.mkdir()
    for name, text, expected in [('a', '1', ['1']), ('a', '22', ['22']), ('b', '3', ['22', '3'])]:
        time.sleep(0.02)
        (more / name).write_text(text)
        for _ in range(2):
            assert lines_of(shared(listing, tmp_path / 'i', quirk=from_other_files)) == expected
    assert len(readers(listing)) == 3


def test_damaged_or_other_index_is_rebuilt(listing, tmp_path, monkeypatch, log):
    folder = tmp_path / 'index'
    shared(listing, folder)
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    for content in (b'', whole[:20], whole[:-9], whole.replace(b'bb', b'bx')):
        path.write_bytes(content)
        assert lines_of(shared(listing, folder)) == ['a', 'bb', 'c', 'd']
    path.with_name(f'.{path.name}.0.partial').touch()  # As a kill during the save leaves it.
    monkeypatch.setattr(stored_index, 'FORMAT', 2)
    shared(listing, folder)
    assert 'it was in format 1' in log() and list(folder.iterdir()) == [path]
    monkeypatch.setattr(np, '__version__', '9.0')
    shared(listing, folder)
    assert len(readers(listing)) == 7


@pytest.mark.parametrize('flaw', ['folder', 'group', 'file', 'owner'])
def test_index_that_others_could_have_written_is_not_loaded(listing, tmp_path, flaw, log):
    folder = tmp_path / 'index'
    shared(listing, folder)
    (path,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)
    if flaw != 'owner':
        dict(file=path).get(flaw, folder).chmod(0o770 if flaw == 'group' else 0o707)
    elif os.geteuid() == 0:
        os.chown(path, 1234, -1)
    else:
        pytest.skip('only root can give a file away')
    assert len(shared(listing, folder)) == 4 and len(readers(listing)) == 2
    assert 'index_dir is not used: others can write to' in log()


def test_bad_options_are_named(listing, log):
    with pytest.raises(ValueError, match="index_dir='s3://a' must be the path of a folder"):
        shared(listing, 's3://a')
    with pytest.raises(TypeError, match=r"dataset='a\.json' must be a config"):
        mmext.SharedDataset('a.json')
    assert len(shared(listing, listing)) == 4 and 'index_dir is not used' in log()
    built = Listed(listing)
    assert mmext.SharedDataset(built) is built and 'has been built already' in log()


def test_check_sees_the_boxes_that_a_shared_dataset_drops(tmp_path):
    from mmengine.config import Config

    from mmext.check.data_check import DataCheck

    album = write_album(tmp_path, 2)
    content = json.loads((tmp_path / 'labels.json').read_text())
    content['annotations'][0]['bbox'] = [4, 4, 0, 20]
    (tmp_path / 'labels.json').write_text(json.dumps(content))
    config = Config(dict(train_dataloader=dict(dataset=dict(type='SharedDataset', dataset=album))))
    assert '0.jpg' in str(DataCheck(config).run(lambda _: None))
