from collections import Counter
from itertools import chain, count, islice

from hypothesis import given
from hypothesis import strategies as st

from mmext.data.position import Sharding
from mmext.data.samplers.reshard import cut, in_step_order, reshard, skip_steps

from .test_contract import quick


def test_by_hand():
    job = in_step_order([[[0, 1], [4, 5], [8, 9]], [[2, 3], [6, 7], [10, 11]]])
    assert skip_steps(job, 1, world_size=2) == [0, 1]
    rest = list(job)
    halved = reshard(iter(rest), Sharding(2, 2), Sharding(3, 2), cut, may_shorten=True)
    assert list(halved) == [[4], [5], [6], [7], [8, 9], [10, 11]]
    repeated = reshard(iter(rest), Sharding(2, 2), Sharding(3, 2), cut, may_shorten=False)
    assert list(repeated) == [*rest, [4, 5], [6, 7]]


def test_endless_epoch_is_dealt_as_it_comes():
    dealt = reshard(cut(count(), 2, False), Sharding(4, 2), Sharding(1, 3), cut, may_shorten=True)
    assert list(islice(dealt, 2)) == [[0, 1, 2], [3, 4, 5]]


splits = st.builds(Sharding, st.integers(1, 9), st.integers(1, 5))


@quick
@given(size=st.integers(0, 90), old=splits, new=splits, may_shorten=st.booleans())
def test_whole_steps_and_no_draw_lost(size, old, new, may_shorten):
    dealt = list(reshard(cut(range(size), old.batch_size, False), old, new, cut, may_shorten))
    assert len(dealt) % new.world_size == 0 and all(0 < len(b) <= new.batch_size for b in dealt)
    if not may_shorten and new.batch_size != old.batch_size:
        assert all(len(batch) == new.batch_size for batch in dealt)
    used = Counter(chain(*dealt))
    assert set(used) == set(range(size)) and used.total() - size < new.world_size * new.batch_size
    if may_shorten and new.batch_size > 1 and size >= 2 * new.world_size:
        assert used.total() == size
