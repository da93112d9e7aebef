"""The hang and its cure, under MMEngine's own multi-process harness."""

import tempfile

import torch
from mmdet.datasets import samplers as stock
from mmengine.dist import all_gather_object

from tests.support.detectors import detector_config, mix, recorder
from tests.support.harness import TwoRanks
from tests.support.runs import build


class TestTwoRanks(TwoRanks):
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
