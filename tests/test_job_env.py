import os

import pytest

from mmext.dist.env import job_env

STEP = dict(SLURM_PROCID='5', SLURM_NTASKS='7', SLURM_LOCALID='1', SLURM_STEP_NUM_NODES='2')


def test_a_slurm_step_meets_on_its_own_first_machine(tmp_path, monkeypatch):
    (tmp_path / 'scontrol').write_text('#!/bin/sh\necho "$3" | tr , "\\n"\n')
    (tmp_path / 'scontrol').chmod(0o755)
    nodes = dict(SLURM_NODELIST='a,b,c', SLURM_STEP_NODELIST='b,c')
    monkeypatch.setattr(os, 'environ', STEP | nodes)
    monkeypatch.setattr('os.get_exec_path', lambda _=None: [str(tmp_path)])
    assert job_env.address('slurm') == 'b' and job_env.rank_info('slurm') == (5, 7, 1)
    assert (job_env.machines(7), job_env.local_ranks(7)) == (2, 4)


def test_a_launcher_that_has_not_started_the_process_is_named(monkeypatch):
    monkeypatch.setattr(os, 'environ', STEP)
    with pytest.raises(ValueError, match='--launcher pytorch needs RANK: start it with torchrun'):
        job_env.rank_info('pytorch')
