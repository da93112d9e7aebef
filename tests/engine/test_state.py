"""What hooks, heads and samplers have learned comes back at a resume."""

import pytest
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, MODELS, init_default_scope

from mmext.core.processes import host_memory
from mmext.geo.cache import blocks, cache_config, cache_file
from tests.support.families import family_job
from tests.support.mask_rcnn import STOCK_CONFIGS
from tests.support.ranks import run_ranks
from tests.support.runs import On, build, log_text
from tests.support.scenes import write_blank_scenes
from tests.support.toy import ToyNet

from .jobs import EPOCHS, STEPS, edited, job, resuming, saving, train


def dynamic_rcnn():
    stock = Config.fromfile(
        STOCK_CONFIGS / 'dynamic_rcnn/dynamic-rcnn_r50_fpn_1x_coco.py'
    ).to_dict()
    rule = stock['model']['train_cfg']['rcnn']['dynamic_rcnn']
    return 'faster_rcnn', {
        'model.roi_head.type': 'DynamicRoIHead',
        'model.roi_head.bbox_head.loss_bbox': stock['model']['roi_head']['bbox_head']['loss_bbox'],
        'model.train_cfg.rcnn.dynamic_rcnn': rule
        | dict(update_iter_interval=2, iou_topk=2, beta_topk=1),
    }


def ddod():
    stock = Config.fromfile(STOCK_CONFIGS / 'ddod/ddod_r50_fpn_1x_coco.py').to_dict()['model']
    small = dict(in_channels=32, feat_channels=32, stacked_convs=1, num_classes=2, use_dcn=False)
    return 'atss', {
        'model.type': 'DDOD',
        'model.bbox_head': stock['bbox_head'] | small,
        'model.train_cfg': stock['train_cfg'],
    }


@MODELS.register_module(force=True)
class DropBlocks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = MODELS.build(
            dict(type='DropBlock', drop_prob=0.9, block_size=1, warmup_iters=30)
        )

    def forward(self, levels):
        return (self.drop(levels[0]), *levels[1:])


def drop_block():
    return 'atss', {'model.neck': [family_job('atss', 1)['model']['neck'], dict(type='DropBlocks')]}


@pytest.mark.parametrize('model', [dynamic_rcnn, ddod, drop_block])
@pytest.mark.stack(every_case=True)
def test_mmdets_heads_and_layers(tmp_path, model):
    family, edits = model()
    config = edited(family_job(family, 5, resilience=dict(hooks=False)), edits)
    config = saving(config, by_epoch=False, interval=3)
    whole = build(tmp_path, config).train()
    rest = build(tmp_path / 'rest', resuming(config, tmp_path / 'iter_3.pth')).train()
    torch.testing.assert_close(rest.state_dict(), whole.state_dict(), rtol=0, atol=0)
    if model is ddod:  # On images this small, its counts do not change the weights of the levels.
        counts = [each.bbox_head.cls_num_pos_samples_per_level for each in (rest, whole)]
        assert counts[0] == counts[1] and any(counts[0])


def test_distillation_has_the_teacher_that_the_config_names(tmp_path):
    def with_teacher(name, steps):
        torch.save(teachers.setdefault(name, MODELS.build(teacher).state_dict()), tmp_path / name)
        model = teacher | dict(type='KnowledgeDistillationSingleStageDetector')
        model |= dict(teacher_config=dict(model=teacher), teacher_ckpt=str(tmp_path / name))
        model['bbox_head'] = model['bbox_head'] | dict(type='LDHead', loss_ld=loss)
        config = family_job('atss', steps, resilience=dict(hooks=False), resume=True)
        return build(tmp_path / 'run', saving(config, by_epoch=False) | dict(model=model)).train()

    init_default_scope('mmdet')
    head = Config.fromfile(STOCK_CONFIGS / 'gfl/gfl_r50_fpn_1x_coco.py').to_dict()['model'][
        'bbox_head'
    ]
    head |= dict(in_channels=32, feat_channels=32, stacked_convs=1, num_classes=2)
    teacher, teachers = family_job('atss', 1)['model'] | dict(type='GFL', bbox_head=head), {}
    loss = dict(type='KnowledgeDistillationKLDivLoss')
    with_teacher('a.pth', 1)
    torch.testing.assert_close(
        with_teacher('b.pth', 2).teacher_model.state_dict(), teachers['b.pth']
    )


class Tally:
    """It adds up the numbers of this rank's samples, so it differs from rank to rank."""

    total = 0

    def state_dict(self):
        return dict(total=torch.tensor(self.total))

    def load_state_dict(self, state):
        self.total = int(state['total'])


@HOOKS.register_module(force=True)
class TallyHook(Tally, Hook):
    def before_train(self, runner):
        self.total = 0

    def before_train_iter(self, runner, batch_idx, data_batch):
        self.total += sum(data_batch['number'])
        data_batch['inputs'][0] += self.total % 7


class WithExtraState(torch.nn.Module):
    total = 0

    def get_extra_state(self):
        return torch.tensor(self.total)

    def set_extra_state(self, state):
        self.total = int(state)


class WithStateDict(torch.nn.Module):
    total = 0

    def state_dict(self, *args, prefix='', **kwargs):
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        state[f'{prefix}total'] = torch.tensor(self.total)
        return state

    def load_state_dict(self, state):
        self.total = int(state.pop('total'))
        return super().load_state_dict(state)


@MODELS.register_module(force=True)
class TallyNet(ToyNet):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.assigner = WithExtraState(), WithStateDict(), Tally()

    def forward(self, inputs, number, mode='tensor'):
        for part in (self.first, self.second, self.assigner):
            part.total += sum(number)
            inputs = [image + part.total % 7 for image in inputs]
        return super().forward(inputs, number, mode)


def whole_and_rest(rank, work_dir, config):
    whole = train(rank, work_dir, config)
    # A hook of another class in front must not get the other's state.
    config = config | dict(custom_hooks=[dict(type='EmptyCacheHook'), *config['custom_hooks']])
    return whole.state, train(
        rank, work_dir / 'rest', resuming(config, work_dir / 'iter_7.pth')
    ).state


def test_state_dict_of_a_users_hook_and_heads_on_each_rank(tmp_path):
    config = job(STEPS, model=dict(type='TallyNet'), custom_hooks=[dict(type='TallyHook')])
    first, second = run_ranks(whole_and_rest, 2, tmp_path, config)
    assert first[0] == first[1] and second[0] == second[1] != first[1]


def test_checkpoint_without_the_optimizer_has_the_state_too(tmp_path):
    config = job(EPOCHS, custom_hooks=[dict(type='TallyHook')])
    config = saving(config, interval=1, save_optimizer=False)
    train(0, tmp_path, config)
    runner = build(tmp_path / 'rest', resuming(config, tmp_path / 'epoch_1.pth'))
    runner.train()
    (hook,) = (hook for hook in runner.hooks if isinstance(hook, TallyHook))
    assert hook.total == 3 * sum(range(24))


@MODELS.register_module(force=True)
class Blind(ToyNet):
    def forward(self, mode, **_):
        return dict(loss=self.layers[0].weight.sum() * 0)


def name_tile(results):
    return dict(number=[results['sample_idx']])


def sweep(rank, root, name, mebibytes, config_edits):
    """The tiles that this rank trains on, on a machine with that much RAM."""
    cache_config.host_memory = lambda: host_memory()._replace(limit=mebibytes << 20)
    blocks.attached.clear()
    cache_file._TOKEN = f'{name}{id(root):x}'
    tiles = dict(type='CachedRasterDataset', data_root=str(root), scenes='*.vrt', tile_size=512)
    dataset = dict(tiles, metainfo=dict(classes=('tree',)), pipeline=[name_tile])
    loader = dict(batch_size=4, sampler=dict(type='TileSampler'), dataset=dataset)
    loader['batch_sampler'] = dict(type='MultiDataAspectRatioBatchSampler')
    own = job(EPOCHS | dict(max_epochs=2), loader, model=dict(type='Blind'), default_scope='mmdet')
    own |= dict(custom_hooks=[], randomness=dict(seed=1), find_unused_parameters=True)
    own, seen = edited(saving(own, by_epoch=False, interval=3), config_edits), []
    look = On(before_train_iter=lambda _, batch_idx, data_batch: seen.append(data_batch['number']))
    build(root / name, own, [look]).train()
    return seen


@pytest.fixture
def scenes(tmp_path):
    """16 MiB of them, which a quarter of 32 MiB cannot hold."""
    return write_blank_scenes(tmp_path, 4, 2048)


@pytest.mark.parametrize(('before', 'after'), [(32, 128), (128, 32)])
def test_sweep_keeps_its_order_on_machines_with_other_ram(scenes, before, after):
    whole = run_ranks(sweep, 2, scenes, 'first', before, {}, machines=2)
    edits = resuming({}, scenes / 'first/iter_3.pth')
    rest = run_ranks(sweep, 2, scenes, 'rest', after, edits, machines=2)
    assert rest == [batches[3:] for batches in whole]
    assert 'The order of samples is exact' in log_text(scenes / 'rest')


def test_edited_cache_size_decides_the_order(scenes):
    run_ranks(sweep, 1, scenes, 'first', 32, {})
    larger = {'train_dataloader.dataset.cache': dict(size='32MiB')}
    (rest,) = run_ranks(sweep, 1, scenes, 'rest', 32, resuming(larger, scenes / 'first/iter_3.pth'))
    (whole,) = run_ranks(sweep, 1, scenes, 'whole', 32, larger)
    assert rest[-16:] == whole[-16:]
