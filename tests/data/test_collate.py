"""compact_collate against pseudo_collate, through real workers."""

import os

import numpy as np
import psutil
import pytest
import torch
from mmdet.datasets.transforms import PackDetInputs
from mmengine.dataset import pseudo_collate
from mmengine.structures import InstanceData
from torch.utils.data import DataLoader

import mmext
from tests.support.ranks import run_ranks
from tests.support.runs import build, plain_config


class Varied:
    def __init__(self, nest=lambda image: image):
        self.nest = nest

    def __len__(self):
        return 40

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        image = torch.rand(5 + index**2 % 90, 7, 3, generator=generator).permute(2, 0, 1)
        boxes = InstanceData(
            bboxes=torch.rand(index % 3, 4, generator=generator),
            labels=torch.arange(index % 3),
            masks=np.full((index % 3, 4, 4), index),
        )
        odd = (
            torch.tensor(index).bfloat16(),
            torch.tensor(True),
            torch.ones(2, requires_grad=True),
        )
        image = (255 * image).byte() if index % 2 else image
        return dict(inputs=self.nest(image), data_samples=boxes, odd=odd, name=str(index))


def described(value):
    if isinstance(value, InstanceData | dict):
        return type(value), {key: described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), list(map(described, value))
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, tuple(value.shape), value.tolist()
    return value


def loader(dataset, collate=mmext.compact_collate, **options):
    options = dict(num_workers=1, timeout=60) | options
    return DataLoader(dataset, 2, collate_fn=collate, **options)


@pytest.mark.parametrize(
    'nest', [lambda image: image, lambda image: [image, image], lambda image: dict(a=image, b=1)]
)
def test_same_batches_whether_they_are_dropped_or_kept(nest):
    dataset = Varied(nest)
    expected = list(map(described, loader(dataset, pseudo_collate, num_workers=0, timeout=0)))
    assert list(map(described, loader(dataset, num_workers=0, timeout=0))) == expected
    assert list(map(described, loader(dataset))) == expected
    assert list(map(described, list(loader(dataset, num_workers=2)))) == expected


def test_a_view_keeps_its_batch_from_being_overwritten():
    views = [batch['inputs'][1][0, 1:3] for batch in loader(Varied())]
    assert described(views) == described([Varied()[i]['inputs'][0, 1:3] for i in range(1, 40, 2)])


def test_a_forked_child_does_not_hand_back_its_parents_batch():
    batches = iter(loader([dict(inputs=torch.full((9,), n)) for n in range(40)]))
    first = next(batches)
    if (child := os.fork()) == 0:
        del first
        os._exit(0)
    os.waitpid(child, 0)
    assert sum(1 for _ in batches) == 19 and first['inputs'][1].tolist() == [1] * 9


def test_memory_is_used_again_and_none_is_left_open():
    files, opened = set(), psutil.Process().num_fds()
    for batch in loader([dict(inputs=torch.ones(99))] * 200):
        address = batch['inputs'][0].data_ptr()
        with open('/proc/self/maps') as maps:
            files |= {line.split()[4] for line in maps if line.startswith(f'{address & ~4095:x}-')}
        assert psutil.Process().num_fds() < opened + 20
    assert 1 <= len(files) <= 5


class Distorted:
    """Images of growing size. Some are cropped afterwards, and one is held on to and shown again."""

    held = None

    def __len__(self):
        return 60

    def __getitem__(self, index):
        np.random.seed(index)
        image = np.random.randint(0, 255, (4 + index // 10 * 50, 9, 3), np.uint8)
        results = mmext.FastPhotoMetricDistortion()(dict(img=image))
        if index == 6:
            self.held = results['img']
        if index % 7 == 0:
            results['img'] = results['img'][1:, 2:]
        if index % 20 == 19:
            results['img'] = self.held
        return dict(inputs=PackDetInputs()(results)['inputs'])


def test_images_that_are_made_in_the_shared_memory_arrive_unchanged():
    expected = list(map(described, loader(Distorted(), pseudo_collate, num_workers=0, timeout=0)))
    assert list(map(described, loader(Distorted()))) == expected
    assert list(map(described, list(loader(Distorted())))) == expected


def weights_after_training(rank, folder, collate):
    config = plain_config([], runner_type='ResilientRunner', randomness=dict(seed=1), epochs=2)
    config['train_dataloader'].update(num_workers=1, collate_fn=dict(type=collate))
    return [weight.tolist() for weight in build(folder, config).train().parameters()]


def test_a_runner_finds_it_by_name_and_trains_the_same_weights(tmp_path):
    ours, stock = (
        run_ranks(weights_after_training, 1, tmp_path, name)
        for name in ('compact_collate', 'pseudo_collate')
    )
    assert ours == stock


def test_a_tensors_axes_keep_their_order_in_memory_and_a_large_one_is_shared():
    image, classes = torch.rand(5, 7, 3).permute(2, 0, 1), torch.arange(2**14).view(128, 128).T
    samples = [dict(inputs=image, classes=classes, small=classes[:4, :6].clone())]
    (batch,) = DataLoader(samples, num_workers=1, collate_fn=mmext.compact_collate)
    torch.testing.assert_close(batch, pseudo_collate(samples), check_stride=True)
    maps = [one for one in psutil.Process().memory_maps(False) if 'mmext-batch' in one.path]
    spans = [range(*(int(end, 16) for end in one.addr.split('-'))) for one in maps]
    is_shared = {k: any(part.data_ptr() in span for span in spans) for k, (part,) in batch.items()}
    assert is_shared == dict(inputs=True, classes=True, small=False)


def test_a_row_of_a_large_tensor_travels_alone_and_an_array_arrives_writable():
    table, fixed = torch.ones(1000, 8, dtype=torch.bfloat16), np.frombuffer(b'abcd', np.uint8)
    samples = [dict(row=table[3], fixed=fixed)]
    (batch,) = DataLoader(samples, num_workers=1, collate_fn=mmext.compact_collate)
    assert batch['row'][0].untyped_storage().nbytes() == 16 and batch['fixed'][0].flags.writeable
