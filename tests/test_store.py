from contextlib import suppress
from datetime import timedelta

import pytest
from torch.distributed import HashStore

from mmext.dist.store import JobStore, StoreQueue


@pytest.mark.parametrize('requests', range(4))
def test_a_rank_that_dies_while_it_posts_blocks_no_reader(requests):
    shared = HashStore()
    shared.set_timeout(timedelta(seconds=1))
    reader, dying, healthy = (StoreQueue(JobStore(shared), rank, 3) for rank in range(3))
    left = iter(range(requests))

    class DiesAfterSomeRequests:
        def __getattr__(self, name):
            next(left)
            return getattr(shared, name)

    dying._store = JobStore(DiesAfterSomeRequests())
    with suppress(StopIteration):
        dying.post('last words')
    healthy.post('one')
    healthy.post('two')
    assert reader.fetch() == ['last words'] * (requests >= 2) + ['one', 'two']
    assert reader.fetch() == []
