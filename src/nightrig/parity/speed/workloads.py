"""The default workloads. Each `time_NAME` returns a function or module, then its inputs, on the CPU."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

Workload = tuple[Any, ...]


def time_add() -> Workload:
    return torch.add, torch.randn(2048, 2048), torch.randn(2048)


def time_attention() -> Workload:
    return functional.scaled_dot_product_attention, *(torch.randn(4, 8, 256, 64) for _ in range(3))


def time_batch_norm() -> Workload:
    return nn.BatchNorm2d(64), torch.randn(16, 64, 56, 56)


def time_conv2d() -> Workload:
    return nn.Conv2d(64, 64, 3, padding=1), torch.randn(8, 64, 56, 56)


def time_cross_entropy() -> Workload:
    return functional.cross_entropy, torch.randn(256, 16384), torch.randint(16384, (256,))


def time_embedding() -> Workload:
    return nn.Embedding(16384, 512), torch.randint(16384, (16, 512))


def time_gelu() -> Workload:
    return functional.gelu, torch.randn(2048, 2048)


def time_layer_norm() -> Workload:
    return nn.LayerNorm(1024), torch.randn(4096, 1024)


def time_matmul() -> Workload:
    return torch.matmul, torch.randn(1024, 1024), torch.randn(1024, 1024)


def time_softmax() -> Workload:
    return nn.Softmax(-1), torch.randn(4096, 1024)


def time_convnet() -> Workload:
    stages = (
        nn.Sequential(nn.Conv2d(width, 2 * width, 3, 2, 1, bias=False), nn.BatchNorm2d(2 * width), nn.ReLU())
        for width in (32, 64, 128)
    )
    stem = nn.Conv2d(3, 32, 7, 2, 3), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 1000)
    return nn.Sequential(*stem, *stages, *head), torch.randn(8, 3, 224, 224)


def time_transformer() -> Workload:
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True) for _ in range(2))
    return nn.Sequential(*layers), torch.randn(8, 128, 256)
