"""Your own workloads: nightrig parity speed --file examples/speed/workloads.py"""

import torch
from torch import nn


def time_feed_forward():
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)), torch.randn(64, 256)


def time_cumsum():
    return torch.cumsum, torch.randn(256, 1024), -1
