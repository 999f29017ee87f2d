"""What the launcher's tests run on each rank."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist


def total(rank):
    value = torch.tensor(rank.index + 1)
    dist.all_reduce(value)
    return rank.index, value.item()


def misbehave(rank, how, folder):
    Path(folder, str(os.getpid())).touch()
    dist.barrier()
    if rank.index == 1:
        if how == "raise":
            raise ArithmeticError("planted")
        if how == "sleep":
            time.sleep(600)
        os.kill(os.getpid(), getattr(signal, how))
    return total(rank)
