"""The hang and its cure, under MMEngine's own multi-process harness."""

import os
import tempfile
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from mmdet.datasets import samplers as stock
from mmengine.dist import all_gather_object
from mmengine.testing._internal import MultiProcessTestCase

from tests.support.detectors import detector_config, mix, recorder
from tests.support.ranks import context
from tests.support.runs import build


class TestTwoRanks(MultiProcessTestCase):
    timeout = 60

    def setUp(self):
        super().setUp()
        self._start_processes(context.Process)

    def _check_return_codes(self, elapsed_time):
        # The parent ends by skipping the test, whether the ranks passed or were killed.
        with mock.patch.object(self, 'skipTest'):
            super()._check_return_codes(elapsed_time)
        assert [process.exitcode for process in self.processes] == [0, 0]

    def join_group(self):
        os.environ.update(LOCAL_RANK=str(self.rank), CUDA_VISIBLE_DEVICES='')
        dist.init_process_group(
            'gloo', f'file://{self.file_name}', timedelta(seconds=30), self.world_size, self.rank
        )

    def test_mmdets_sampler_gives_ranks_unequal_counts(self):
        self.join_group()
        base = stock.MultiDataSampler(mix(100, 100), [1, 1], seed=0)
        sampler = stock.MultiDataAspectRatioBatchSampler(base, [2, 2], 2)
        counts = []
        for epoch in range(10):
            base.set_epoch(epoch)
            counts.append(len(list(sampler)))
        first, second = all_gather_object(counts)
        assert first != second

    def test_a_runner_finishes_three_epochs_with_ours(self):
        self.join_group()
        seen = []
        with tempfile.TemporaryDirectory() as work_dir:
            runner = build(work_dir, detector_config(), [recorder(seen)])
            runner.train()
        assert type(runner.train_dataloader.batch_sampler).__module__.startswith('mmext.')
        assert runner.epoch == 3
        assert all_gather_object(len(seen)) == [30, 30]
        weights = torch.cat([p.detach().ravel() for p in runner.model.parameters()])
        assert torch.equal(*all_gather_object(weights))
