"""Takes a training step as one rank of a job, and writes which allocator served it. Usage: worker.py STYLE FOLDER"""

import json
import os
import sys
import time
from pathlib import Path

import torch

style, folder = sys.argv[1:]


def report(rank):
    seen = [torch.cuda.get_allocator_backend(), torch.cuda.max_memory_allocated(rank) > 0]
    Path(folder, f"{rank}.json").write_text(json.dumps(seen))


def plain():
    rank = int(os.environ["LOCAL_RANK"])
    torch.nn.Linear(8, 8, device=rank)(torch.ones(8, device=rank)).sum().backward()
    report(rank)


def lightning():
    import pytorch_lightning as pl

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 8)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def on_train_end(self):
            report(self.global_rank)

    strategy = pl.strategies.DDPStrategy(process_group_backend="gloo")
    trainer = pl.Trainer(accelerator="cuda", devices=2, strategy=strategy, max_epochs=1, barebones=True)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 8)))


{"plain": plain, "lightning": lightning}[style]()
# PyTorch's threads take the GIL to clear up after a backward pass or a collective. If Python is exiting by then, the
# process aborts, whatever its allocator.
time.sleep(1)
