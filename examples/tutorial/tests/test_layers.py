import os

import torch
from torch import nn

DEVICE = os.environ["TEST_DEVICE"]


def check(model, *shape):
    """Asserts that the model gives the same output on the device as on the CPU."""
    x = torch.randn(shape)
    expected = model(x)
    actual = model.to(DEVICE)(x.to(DEVICE))
    torch.testing.assert_close(actual.cpu(), expected)


def setup_function():
    torch.manual_seed(0)


def test_convolution():
    check(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), 2, 3, 8, 8)


def test_normalization():
    check(nn.Sequential(nn.LayerNorm(8), nn.Softmax(dim=1)), 4, 8)


def test_feed_forward():
    check(nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)), 4, 8)


def test_batch_norm_learns_the_mean():
    norm = nn.BatchNorm1d(3, momentum=1.0).to(DEVICE)
    x = torch.randn(16, 3)
    norm(x.to(DEVICE))
    torch.testing.assert_close(norm.running_mean.cpu(), x.mean(0))
