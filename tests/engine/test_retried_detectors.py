"""Real detectors on two ranks run out of memory again and again, and end as if they had not."""

import pytest
from torch.multiprocessing.reductions import StorageWeakRef

from tests.support.families import FAMILIES, family_job
from tests.support.planted import broken, plant, spread, unbroken
from tests.support.ranks import run_ranks
from tests.support.runs import build


def fail_in_turns(rank, folder, family):
    config = family_job(family, steps=14, resilience=dict(hooks=False))
    expected, counts = unbroken(folder, config)
    # A dozen points, dealt to the ranks in turns. In the last two steps, both ranks fail.
    points = {s: point for s, point in spread(counts, range(12)).items() if s // 2 % 2 == rank}
    middle = {part: counts[12][part] // (2 + rank) for part in ('forward', 'backward')}
    points[12] = 'backward', middle['backward']
    points[13] = (part := ('forward', 'backward')[rank]), middle[part]
    state, recovered = broken(folder, config, points)
    return state == expected, recovered


@pytest.mark.parametrize('family', FAMILIES)
@pytest.mark.slow
@pytest.mark.stack
def test_the_weights_are_the_unbroken_runs(tmp_path, family):
    assert run_ranks(fail_in_turns, 2, tmp_path, family, timeout=240) == [
        (True, [0, 1, 4, 5, 8, 9, 12, 13]),
        (True, [2, 3, 6, 7, 10, 11, 12, 13]),
    ]


@pytest.mark.parametrize('part', ['forward', 'backward'])
@pytest.mark.parametrize('family', FAMILIES)
def test_the_failed_attempts_activations_are_gone_before_the_next(tmp_path, family, part):
    config = family_job(family, steps=1, resilience=dict(hooks=False))
    _, counts = unbroken(tmp_path, config)
    runner = build(tmp_path, config)
    maps, alive = [], []
    backbone = runner.model.backbone
    backbone.register_forward_pre_hook(lambda *_: alive.append(sum(not m.expired() for m in maps)))
    backbone.register_forward_hook(
        lambda *call: maps.extend(StorageWeakRef(level.untyped_storage()) for level in call[-1])
    )
    plant(runner, {0: (part, counts[0]['forward'] - 1 if part == 'forward' else 40)})
    runner.train()
    assert alive == [0, 0]
