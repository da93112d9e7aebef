"""A resumed run trains what the config says now, or is refused."""

import copy

import pytest
import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.optim import CosineAnnealingLR, OptimWrapper
from mmengine.registry import MODELS, OPTIM_WRAPPER_CONSTRUCTORS
from torch.utils.data import DataLoader

from mmext import ResilientRunner
from tests.support.families import family_job, in_order, pictures
from tests.support.mask_rcnn import STOCK_CONFIGS
from tests.support.ranks import run_ranks
from tests.support.runs import On, build, findings, log_text
from tests.support.toy import Numbered, ToyNet, toy_loader

from .jobs import EPOCHS, STEPS, both_loops, edited, job, resuming, saving, train, with_validation

RESUME = dict(resume=True)
SEED = dict(randomness=dict(seed=1))


def changes(work_dir):
    (finding,) = (f for f in findings(work_dir) if f['kind'] == 'config_changed')
    assert all(change['key'] in finding['message'] for change in finding['changes'][:20])
    return {change['key']: (change['old'], change['new']) for change in finding['changes']}


def rates_after_edit(tmp_path, config, edits, name='iter_14.pth'):
    """Those of the resumed run, and of the same steps of a run that always had the edits."""
    train(0, tmp_path / 'first', config)
    config = saving(edited(config, edits))
    rest = train(0, tmp_path / 'rest', resuming(config, tmp_path / 'first' / name))
    whole = train(0, tmp_path / 'whole', config)
    assert 0 < len(rest.rates) < len(whole.rates)
    return rest.rates, whole.rates[-len(rest.rates) :]


@both_loops
def test_lower_rate(tmp_path, loop):
    rest, whole = rates_after_edit(tmp_path, job(loop), {'optim_wrapper.optimizer.lr': 1e-4})
    assert rest == whole and max(rest) < 1e-4
    assert changes(tmp_path / 'rest') == {'optim_wrapper.optimizer.lr': ('0.01', '0.0001')}


WARM_UP = dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=20)
SCHEDULES = dict(
    none=None,
    milestones=[WARM_UP, dict(type='MultiStepLR', milestones=[1, 2])],
    cosine=[WARM_UP, dict(type='CosineAnnealingLR', eta_min=1e-4)],
    poly=dict(type='PolyLR', power=0.9, by_epoch=False),
    cycle=[dict(type='OneCycleLR', eta_max=0.03, by_epoch=False)],
    yolox=[
        dict(type='mmdet.QuadraticWarmupLR', end=1, convert_to_iter_based=True),
        dict(type='CosineAnnealingLR', begin=1, end=2, convert_to_iter_based=True),
        dict(type='ConstantLR', factor=1, begin=2),
    ],
)


@pytest.mark.parametrize('name', SCHEDULES)
def test_another_schedule(tmp_path, name):
    rest, whole = rates_after_edit(tmp_path, job(EPOCHS), dict(param_scheduler=SCHEDULES[name]))
    assert rest == whole and len(rest) == 22


@pytest.mark.parametrize('name', ['cosine', 'poly', 'cycle', 'yolox'])
def test_every_group_gets_its_own_rate(tmp_path, name):
    def last_state(work_dir, config):
        (runner := build(work_dir, config)).train()
        groups = [dict(group, params=None) for group in runner.optim_wrapper.param_groups]
        return groups, [each.get_last_value() for each in runner.param_schedulers]

    keys = {'layers.3': dict(lr_mult=3)}
    config = edited(job(EPOCHS), {'optim_wrapper.paramwise_cfg': dict(custom_keys=keys)})
    train(0, tmp_path, config)
    config = saving(config | dict(param_scheduler=SCHEDULES[name]))
    rest = last_state(tmp_path / 'rest', resuming(config, tmp_path / 'iter_26.pth'))
    assert rest == last_state(tmp_path / 'whole', config) and len(rest[0]) == 7


@pytest.mark.parametrize(
    ('loop', 'edit'),
    [(EPOCHS, {'train_cfg.max_epochs': 5}), (STEPS, {'train_cfg.max_iters': 30})],
)
def test_finished_run_is_made_longer(tmp_path, loop, edit):
    by_epoch = loop is EPOCHS
    cosine = dict(type='CosineAnnealingLR', by_epoch=by_epoch, convert_to_iter_based=by_epoch)
    config = saving(job(loop, param_scheduler=[cosine], **RESUME), by_epoch=by_epoch)
    done = len(train(0, tmp_path, config).rates)
    rest, whole = (train(0, tmp_path / name, edited(config, edit)) for name in ('', 'whole'))
    assert rest.rates == whole.rates[done:] and rest.rates[0] > 1e-3


def test_plateau_keeps_its_reductions_under_another_rate(tmp_path):
    plateau = dict(type='ReduceOnPlateauLR', monitor='toy/loss', patience=0, threshold=0.99)
    config = with_validation(job(EPOCHS | dict(max_epochs=5), param_scheduler=[plateau]), 1)
    edit = {'optim_wrapper.optimizer.lr': 0.02}
    rest, whole = rates_after_edit(tmp_path, config, edit, 'iter_40.pth')
    assert rest == whole and rest[0] == pytest.approx(2e-4) and rest[-1] < rest[0]


def optimizer_at_the_start(work_dir, config):
    seen = []
    look = On(before_train=lambda r: seen.append(copy.deepcopy(r.optim_wrapper.state_dict())))
    build(work_dir, config, [look]).train()
    return seen[0]


def test_decay_and_groups_change_and_each_parameter_keeps_its_state(tmp_path):
    config = job(STEPS)
    train(0, tmp_path, config)
    edits = {
        'optim_wrapper.optimizer.weight_decay': 0.5,
        'optim_wrapper.paramwise_cfg': dict(norm_decay_mult=0),
    }
    now = optimizer_at_the_start(
        tmp_path / 'rest', resuming(edited(config, edits), tmp_path / 'iter_8.pth')
    )
    assert [group['weight_decay'] for group in now['param_groups']] == [0.5, 0.5, 0, 0, 0.5, 0.5]
    stored = torch.load(tmp_path / 'iter_8.pth', weights_only=False)['optimizer']
    torch.testing.assert_close(now['state'], stored['state'], rtol=0, atol=0)


def test_edits_that_change_no_rate_leave_the_run_exact(tmp_path):
    config = job(STEPS)
    whole = train(0, tmp_path, config)
    edits = {'optim_wrapper.clip_grad': dict(max_norm=1e9), 'train_dataloader.pin_memory': False}
    rest = train(0, tmp_path / 'rest', resuming(edited(config, edits), tmp_path / 'iter_7.pth'))
    assert rest.state == whole.state
    assert changes(tmp_path / 'rest') == {
        'optim_wrapper.clip_grad.max_norm': (None, '1000000000.0')
    }


def test_unedited_resume_keeps_what_a_hook_did_to_the_rate(tmp_path):
    def halve(runner, **_):
        runner.optim_wrapper.param_groups[0]['lr'] /= 1 + (runner.iter == 3)

    config, hooks = job(STEPS, param_scheduler=None), [On(before_train_iter=halve)]
    whole = train(0, tmp_path, config, hooks)
    rest = train(0, tmp_path / 'rest', resuming(config, tmp_path / 'iter_7.pth'), hooks)
    assert rest.state == whole.state and findings(tmp_path / 'rest') == []


def test_an_edit_is_told_once_and_the_next_resume_is_exact(tmp_path):
    train(0, tmp_path / 'a', job(EPOCHS))
    config = edited(job(EPOCHS), {'optim_wrapper.optimizer.lr': 0.02})
    second = train(0, tmp_path / 'b', resuming(config, tmp_path / 'a/iter_5.pth'))
    third = train(0, tmp_path / 'c', resuming(config, tmp_path / 'b/iter_19.pth'))
    assert third.state == second.state and findings(tmp_path / 'c') == []
    stored = torch.load(tmp_path / 'c/iter_36.pth', weights_only=False)
    assert 'lr=0.02' in stored['message_hub']['runtime_info']['cfg']


@pytest.mark.parametrize('options', [dict(save_optimizer=False), dict(save_param_scheduler=False)])
def test_checkpoint_that_lacks_a_part_goes_on_at_its_rate(tmp_path, options):
    config = saving(job(EPOCHS), interval=1, **options)
    whole = train(0, tmp_path, config)
    assert (
        train(0, tmp_path / 'b', resuming(config, tmp_path / 'epoch_1.pth')).rates
        == whole.rates[12:]
    )


def test_best_checkpoint_goes_on_at_its_rate(tmp_path):
    options = dict(save_best='toy/loss', rule='less', save_last=False)
    config = saving(with_validation(job(EPOCHS, **SEED), 1), **options)
    first_is_best = On(20, after_val_epoch=lambda r, metrics: metrics.update({'toy/loss': r.epoch}))
    whole = train(0, tmp_path, config, [first_is_best])
    assert train(0, tmp_path, config | RESUME).rates == whole.rates[12:]
    assert 'best_toy_loss_epoch_1.pth has no optimizer' in log_text(tmp_path)


def test_another_metric_for_save_best_is_not_held_to_the_old_score(tmp_path):
    scores = On(20, after_val_epoch=lambda r, metrics: metrics.update(ap_50=9, ap=r.epoch))
    config = with_validation(job(EPOCHS | dict(max_epochs=1), **RESUME), 1)
    train(0, tmp_path, saving(config, interval=1, save_best='ap_50', rule='greater'), [scores])
    config = saving(config, interval=1, save_best='ap', rule='greater')
    train(0, tmp_path, edited(config, {'train_cfg.max_epochs': 2}), [scores])
    best = sorted(path.name for path in tmp_path.glob('best*'))
    assert best == ['best_ap_50_epoch_1.pth', 'best_ap_epoch_2.pth']


def test_best_score_outlasts_an_edit_to_the_checkpoints_names(tmp_path):
    scores = On(20, after_val_epoch=lambda r, metrics: metrics.update(ap=-r.epoch))
    config = with_validation(job(EPOCHS | dict(max_epochs=1), **RESUME), 1)
    train(0, tmp_path, saving(config, interval=1, save_best='ap', rule='greater'), [scores])
    config = saving(config, by_epoch=False, interval=12, save_best='ap', rule='greater')
    train(0, tmp_path, edited(config, {'train_cfg.max_epochs': 2}), [scores])
    assert [path.name for path in tmp_path.glob('best*')] == ['best_ap_epoch_1.pth']


def test_early_stopping_on_another_metric_is_not_held_to_the_old_score(tmp_path):
    def epochs_done(metric, most):
        hook = dict(type='EarlyStoppingHook', monitor=metric, rule='greater', patience=1)
        config = job(EPOCHS | dict(max_epochs=most), custom_hooks=[hook], **RESUME)
        config = saving(with_validation(config, 1), interval=1)
        return train(0, tmp_path, config, [scores]).epochs[-1] + 1

    scores = On(
        20, after_val_epoch=lambda r, metrics: metrics.update(ap_50=9 + r.epoch, ap=r.epoch)
    )
    assert (epochs_done('ap_50', 2), epochs_done('ap', 4)) == (2, 4)


def test_without_ema_training_goes_on_from_the_trained_weights(tmp_path):
    plain = job(STEPS, custom_hooks=[], **SEED)
    train(0, tmp_path / 'first', job(STEPS, **SEED))
    rest = train(0, tmp_path / 'rest', resuming(plain, tmp_path / 'first/iter_7.pth'))
    assert rest.state == train(0, tmp_path / 'whole', plain).state
    assert list(changes(tmp_path / 'rest')) == ['custom_hooks.EMAHook']


def test_checkpoint_whose_config_cannot_be_read_still_gives_way(tmp_path):
    stock = {key: value for key, value in job(EPOCHS).items() if key != 'runner_type'}
    train(0, tmp_path, stock | dict(note=object()))
    config = edited(job(EPOCHS), {'optim_wrapper.optimizer.lr': 0.02})
    rest = train(0, tmp_path / 'rest', resuming(config, tmp_path / 'iter_14.pth'))
    assert rest.rates == train(0, tmp_path / 'whole', config).rates[14:]


def test_checkpoint_of_the_stock_runner(tmp_path):
    stock = {key: value for key, value in job(EPOCHS).items() if key != 'runner_type'}
    train(0, tmp_path, stock)
    config = edited(job(EPOCHS), {'optim_wrapper.optimizer.lr': 0.02})
    rest = train(0, tmp_path / 'rest', resuming(config, tmp_path / 'iter_14.pth'))
    assert rest.rates == train(0, tmp_path / 'whole', config).rates[14:]
    assert list(changes(tmp_path / 'rest')) == ['optim_wrapper.optimizer.lr']


def test_auto_scale_lr_follows_the_batch_and_the_schedule_still_ends_in_time(tmp_path):
    config = job(EPOCHS, auto_scale_lr=dict(enable=True, base_batch_size=4))
    run_ranks(train, 2, tmp_path / 'two', config)
    config['resilience']['global_batch'] = 8  # Of 16, with its accumulation.
    rest = train(0, tmp_path / 'one', resuming(config, tmp_path / 'two/iter_8.pth'))
    assert rest.rates == train(0, tmp_path / 'whole', config).rates[16:]
    assert changes(tmp_path / 'one') == {'auto_scale_lr.scaled_lr': ('0.01', '0.005')}
    again = train(0, tmp_path / 'again', resuming(config, tmp_path / 'one/iter_11.pth'))
    assert again.state == rest.state


def test_optimizer_and_schedule_that_were_built_in_python(tmp_path):
    def rates(name, lr, **options):
        model, seen = ToyNet(), []
        wrapper = OptimWrapper(torch.optim.SGD(model.parameters(), lr))
        look = On(before_train_iter=lambda r, **_: seen.append(wrapper.get_lr()['lr'][0]))
        ResilientRunner(
            model,
            str(tmp_path / name),
            DataLoader(Numbered(8), 2, collate_fn=pseudo_collate),
            train_cfg=dict(by_epoch=True, max_epochs=3),
            optim_wrapper=wrapper,
            param_scheduler=CosineAnnealingLR(wrapper, 12, by_epoch=False),
            custom_hooks=[look],
            experiment_name=f'{tmp_path.name}_{name}',
            **options,
        ).train()
        return seen

    rates('first', 0.01)
    rest = rates('rest', 0.02, resume=True, load_from=str(tmp_path / 'first/epoch_1.pth'))
    assert rest == rates('whole', 0.02)[4:]


@MODELS.register_module(force=True)
class TwoOptimizers(ToyNet):
    def train_step(self, data, optim_wrapper):
        loss = self(**self.data_preprocessor(data, True), mode='loss')['loss']
        loss.backward()
        for wrapper in optim_wrapper.values():
            wrapper.step()
            wrapper.zero_grad()
        return dict(loss=loss.detach())


@OPTIM_WRAPPER_CONSTRUCTORS.register_module(force=True)
class OneForEachConv:
    def __init__(self, optim_wrapper_cfg, paramwise_cfg=None):
        self.options = optim_wrapper_cfg

    def __call__(self, model):
        from mmengine.optim import OptimWrapperDict, build_optim_wrapper

        layers = dict(first=model.layers[0], last=model.layers[3])
        return OptimWrapperDict(
            **{k: build_optim_wrapper(v, self.options[k]) for k, v in layers.items()}
        )


def test_several_optimizers(tmp_path):
    def rates(name, lr, **options):
        wrappers = dict(first=dict(optimizer=dict(type='Adam', lr=lr)))
        wrappers |= dict(
            last=dict(optimizer=dict(type='SGD', lr=0.01)), constructor='OneForEachConv'
        )
        config, seen = job(STEPS, model=dict(type='TwoOptimizers'), optim_wrapper=wrappers), []
        look = On(before_train_iter=lambda runner, **_: seen.append(runner.optim_wrapper.get_lr()))
        build(tmp_path / name, config | options, [look]).train()
        return seen

    rates('first', 0.01)
    rest = rates('rest', 0.02, resume=True, load_from=str(tmp_path / 'first/iter_7.pth'))
    assert rest == rates('whole', 0.02)[7:]


@pytest.fixture(scope='module')
def detector(tmp_path_factory):
    """mmdet's ATSS after two of its four steps."""
    folder = tmp_path_factory.mktemp('detector')
    config = saving(family_job('atss', 2, resilience=dict(hooks=False)), by_epoch=False)
    config['train_dataloader'] = in_order(pictures(8))
    build(folder, config).train()
    return folder / 'iter_2.pth', edited(config, {'train_cfg.max_iters': 4})


def with_classes(*classes):
    return dict(train_dataloader=in_order(pictures(8, metainfo=dict(classes=classes))))


@pytest.mark.parametrize(
    ('edits', 'reason'),
    [
        (with_classes('rare', 'common'), "has 'common' as class 0, and the config has 'rare'"),
        (with_classes('common', 'rare', 'new'), 'trained on 2 classes, and the config has 3'),
        ({'model.bbox_head.num_classes': 3}, r'atss_cls\.weight has the shape \(2,'),
        ({'model.backbone.depth': 34}, 'it has no backbone.layer1.2.conv1.weight'),
        ({'model.neck.num_outs': 4}, 'it also has neck.fpn_convs.4'),
        ({'model.bbox_head.bbox_coder.target_stds': [1] * 4}, r'target_stds was \[0.1, 0.1,'),
        ({'model.data_preprocessor.bgr_to_rgb': False}, 'bgr_to_rgb was True and is now False'),
        ({'optim_wrapper.optimizer': dict(type='AdamW')}, 'type was SGD and is now AdamW'),
    ],
)
def test_edit_that_the_weights_cannot_follow(tmp_path, detector, edits, reason):
    checkpoint, config = detector
    (tmp_path / 'iter_2.pth').write_bytes(checkpoint.read_bytes())
    with pytest.raises(ValueError, match=f'{reason}.* fine-tune from its weights instead'):
        build(tmp_path, edited(config, edits) | RESUME).train()
    assert [path.name for path in tmp_path.rglob('*.pth')] == ['iter_2.pth']


@pytest.mark.parametrize(
    'edits',
    [
        with_classes('common', 'scarce'),
        {'model.test_cfg.score_thr': 0.5, 'model.train_cfg.assigner.topk': 5},
        {'model.bbox_head.loss_bbox': dict(type='DIoULoss'), 'model.backbone.with_cp': True},
    ],
)
def test_edit_of_the_model_that_they_can(tmp_path, detector, edits):
    checkpoint, config = detector
    (tmp_path / 'iter_2.pth').write_bytes(checkpoint.read_bytes())
    runner = build(tmp_path, edited(config, edits) | RESUME)
    runner.train()
    assert (runner.first_step, runner.iter) == (2, 4) and len(changes(tmp_path)) > 1


@pytest.mark.parametrize(
    ('family', 'file'),
    [
        ('rtmdet', 'rtmdet/rtmdet_tiny_8xb32-300e_coco.py'),
        ('detr', 'detr/detr_r50_8xb2-150e_coco.py'),
    ],
)
def test_mmdets_own_optimizers_and_schedules(tmp_path, family, file):
    stock = Config.fromfile(STOCK_CONFIGS / file).to_dict()
    config = family_job(family, 0, resilience=dict(hooks=False), log_processor={})
    config |= {key: stock[key] for key in ('optim_wrapper', 'param_scheduler')}
    config |= dict(train_cfg=EPOCHS | dict(max_epochs=1), train_dataloader=in_order(pictures(4)))

    def last_rates(work_dir, config):
        runner = build(work_dir, saving(config, interval=1) | RESUME)
        runner.train()
        return runner.optim_wrapper.get_lr()

    last_rates(tmp_path, config)
    config = edited(config, {'optim_wrapper.optimizer.lr': 1e-5, 'train_cfg.max_epochs': 2})
    assert last_rates(tmp_path, config) == last_rates(tmp_path / 'whole', config)


def test_strategy_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="would ignore strategy='FSDPStrategy'"):
        build(tmp_path, job(STEPS, toy_loader(), strategy=dict(type='FSDPStrategy')))
