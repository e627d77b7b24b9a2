"""`fit`'s model, optimiser and batches with nothing around them: `python -m ... FOLDER`."""

import sys
import time

import torch

from gcu_zoo.bench.kernels import paper_optimizer, train_step
from gcu_zoo.bench.turns import wait_for_turn
from gcu_zoo.hardware import keep_freed_memory
from gcu_zoo.models import build_network
from gcu_zoo.training.datamodule import ImageData

if __name__ == "__main__":
    keep_freed_memory()
    data = ImageData("folder", sys.argv[1], augment="shift_flip", num_workers=0)
    network = build_network("compact_cnn", conv_activation="gcu")
    network.to(memory_format=torch.channels_last)
    optimizer, seconds_per_step = paper_optimizer(network), 0.0
    while True:
        data.seed += 1
        batches = list(data.train_dataloader())
        wait_for_turn(seconds_per_step)
        start = time.perf_counter()
        for images, labels in batches:
            train_step(network, optimizer, images, labels)
        seconds_per_step = (time.perf_counter() - start) / len(batches)
