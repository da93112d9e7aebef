import subprocess

import psutil
import pytest

from mmext.core.processes import host_memory
from mmext.core.sizes import parse_size
from mmext.monitor.probes import process_tree


def write_cgroup(root, membership, folder, files):
    files = {f'sys/fs/cgroup/{folder}/{name}': text for name, text in files.items()}
    for name, text in {'proc/self/cgroup': membership, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f'{text}\n')


def test_limit_on_a_parent_group_as_under_slurm(tmp_path):
    write_cgroup(tmp_path, '0::/job/task', 'job/task', {'memory.max': 'max'})
    files = {'memory.max': 1000, 'memory.current': 700, 'memory.stat': 'anon 5\ninactive_file 200'}
    write_cgroup(tmp_path, '0::/job/task', 'job', files)
    assert host_memory(tmp_path) == (1000, 500)


def test_version_1_group_mounted_as_the_root_as_under_docker(tmp_path):
    files = {'memory.limit_in_bytes': 1000, 'memory.usage_in_bytes': 100}
    write_cgroup(tmp_path, '5:cpu:/x\n4:memory:/docker/abc', 'memory', files)
    assert host_memory(tmp_path) == (1000, 900)


@pytest.mark.parametrize(
    ('membership', 'folder', 'names', 'prefix'),
    [
        ('0::/', '', ('max', 'current'), ''),
        ('4:memory:/', 'memory', ('limit_in_bytes', 'usage_in_bytes'), 'total_'),
    ],
)
def test_a_dataset_in_the_page_cache_is_not_memory_in_use(
    tmp_path, membership, folder, names, prefix
):
    """Shared memory, as the raster cache is, counts as a file but cannot be given up."""
    sizes = dict(file=800, shmem=100, active_file=690, inactive_file=10)
    stat = '\n'.join(f'{prefix}{key} {size}' for key, size in sizes.items())
    files = {f'memory.{names[0]}': 1000, f'memory.{names[1]}': 999, 'memory.stat': stat}
    write_cgroup(tmp_path, membership, folder, files)
    assert host_memory(tmp_path) == (1000, 701)


def test_no_limit_gives_the_machine(tmp_path):
    assert host_memory(tmp_path).limit == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ('text', 'size'),
    [(0, 0), (4e9, 4 * 10**9), ('4GiB', 2**32), ('1.5 mb', 1_500_000), ('2G', 2**31), ('25%', 250)],
)
def test_sizes(text, size):
    assert parse_size(text, 'size', percent_of=1000) == size


@pytest.mark.parametrize('text', [-1, 0.25, '120%', 'GiB', '4 apples', True, '1,5GiB'])
def test_what_is_not_a_size(text):
    with pytest.raises(ValueError, match=f'size={text!r} is not a size'):
        parse_size(text, 'size', percent_of=1000)


def test_the_gauge_walks_the_pages_again_only_when_the_tree_has_changed(monkeypatch):
    walks, walk = [], process_tree._walk
    monkeypatch.setattr(process_tree, '_walk', lambda pids: walks.append(pids) or walk(pids))
    monkeypatch.setattr(process_tree, '_SHARE_OF_TIME', 1e-9)
    gauge = process_tree.TreeGauge()
    first = gauge.measure()
    assert gauge.measure()['pss'] == first['pss'] and len(walks) == 1
    ballast = b'x' * 2**28
    assert gauge.measure()['heap'] > first['heap'] + len(ballast) / 2
    with subprocess.Popen(['cat'], stdin=subprocess.PIPE) as child:
        assert gauge.measure()['workers'] == first['workers'] + 1 and child.pid in walks[-1]
