from contextlib import suppress
from datetime import timedelta

import pytest
from torch.distributed import HashStore, PrefixStore

from mmext.dist.store import Mailbox


@pytest.mark.parametrize('requests', range(4))
def test_a_rank_that_dies_while_it_posts_blocks_no_reader(requests):
    shared = HashStore()
    shared.set_timeout(timedelta(seconds=1))
    reader, dying, healthy = (Mailbox(shared, 'box', rank, 3) for rank in range(3))
    left = iter(range(requests))

    class DiesAfterSomeRequests:
        def __getattr__(self, name):
            next(left)
            return getattr(PrefixStore('box', shared), name)

    dying._store = DiesAfterSomeRequests()
    with suppress(StopIteration):
        dying.post('last words')
    healthy.post('one')
    healthy.post('two')
    assert reader.fetch() == ['last words'] * (requests >= 2) + ['one', 'two']
    assert reader.fetch() == []
