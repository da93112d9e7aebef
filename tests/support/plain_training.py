"""A user's script: trains on a TileDataset, and writes down what each rank saw.

Usage: plain_training.py alone|ranks|spawn|spawn-dataset|ddp|ddp_spawn START_METHOD. The last two
are Lightning's strategies.
"""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from mmext import TileDataset, TileSampler

MODE, METHOD = sys.argv[1:]
EPOCHS = 4


def dataset():
    return TileDataset('images', 'cover/{stem}.tif', tile_size=32, cache=dict(size='4MiB'))


def loader_of(tiles):
    options = dict(num_workers=1, multiprocessing_context=METHOD, persistent_workers=True)
    return DataLoader(tiles, 4, sampler=TileSampler(tiles), timeout=100, **options)


def loss_of(model, batch, seen):
    seen['epochs'][-1] += batch['window'].tolist()
    loss = cross_entropy(model(batch['image'] / 100 - 1), batch['mask'], ignore_index=255)
    seen['losses'].append(loss.item())
    return loss


def report(rank, tiles, seen):
    seen.update(tiles.cache_counters(), cache=str(tiles.readers.cache.path))
    seen['mm'] = [name for name in sys.modules if name.startswith(('mmengine', 'mmcv', 'mmdet'))]
    Path(f'{rank}.json').write_text(json.dumps(seen))


def train(rank, loader=None):
    torch.manual_seed(rank)
    loader, model = loader or loader_of(dataset()), torch.nn.Conv2d(4, 3, 1)
    if MODE != 'alone':
        place = dict(rank=rank, world_size=2, timeout=timedelta(seconds=100))
        dist.init_process_group('gloo', f'file://{Path("store").absolute()}', **place)
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer, seen = torch.optim.Adam(model.parameters(), 0.3), dict(epochs=[], losses=[])
    for _ in range(EPOCHS):
        seen['epochs'].append([])
        for batch in loader:
            optimizer.zero_grad()
            loss_of(model, batch, seen).backward()
            optimizer.step()
    report(rank, loader.dataset, seen)
    if MODE != 'alone':
        dist.barrier()
        dist.destroy_process_group()


if MODE.startswith('ddp'):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.seen = torch.nn.Conv2d(4, 3, 1), dict(epochs=[], losses=[])

        def on_train_epoch_start(self):
            self.seen['epochs'].append([])

        def training_step(self, batch):
            return loss_of(self.model, batch, self.seen)

        def on_train_end(self):
            report(self.global_rank, self.trainer.train_dataloader.dataset, self.seen)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.3)


if __name__ == '__main__':
    if MODE.startswith('ddp'):
        options = dict(accelerator='cpu', devices=2, max_epochs=EPOCHS, barebones=True)
        lightning.Trainer(strategy=MODE, **options).fit(Task(), loader_of(dataset()))
    elif MODE.startswith('spawn'):
        torch.multiprocessing.spawn(train, (None if MODE == 'spawn' else loader_of(dataset()),), 2)
    else:
        train(int(os.environ.get('RANK', 0)))
