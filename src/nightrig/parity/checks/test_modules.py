"""Checks the common nn modules, with random sizes and options."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nightrig.parity import autotest, constant, integer, module, nothing, oneof, real, tensor
from nightrig.parity.autotests import Generator

floats = partial(autotest, dtypes=(torch.float32, torch.float16, torch.bfloat16))

batch, channels, features, length = integer(1, 4), integer(1, 8), integer(1, 40), integer(1, 12)
groups, heads = integer(1, 3), integer(1, 4)


def flag() -> Generator:
    return nothing() | True | False


def image(dimensions: int, depth: Any = channels) -> Generator:
    return tensor(batch, depth, *(integer(3, 24 // dimensions) for _ in range(dimensions)))


def convolution(kind: Callable[..., nn.Module], **options: Any) -> Generator:
    return module(
        kind,
        groups * channels,
        groups * integer(1, 6),
        kernel_size=integer(1, 3),
        stride=nothing() | integer(1, 3),
        padding=nothing() | integer(0, 2),
        dilation=nothing() | integer(1, 2),
        groups=groups,
        bias=flag(),
        **options,
    )


def pooling(kind: Callable[..., nn.Module], **options: Any) -> Generator:
    stride, padding = nothing() | integer(1, 3), nothing() | integer(0, 1)
    return module(kind, integer(2, 3), stride=stride, padding=padding, ceil_mode=flag(), **options)


def recurrent(kind: Callable[..., nn.Module]) -> Generator:
    return module(kind, features, integer(1, 16), num_layers=integer(1, 2), bias=flag(), bidirectional=flag())


@floats(
    linear=module(nn.Linear, features, integer(1, 40), bias=flag()),
    x=tensor(batch | nothing(), length, features),
)
def test_linear(linear: nn.Module, x: Tensor) -> Any:
    return linear(x)


@floats(conv=convolution(nn.Conv1d), x=image(1, groups * channels))
def test_conv1d(conv: nn.Module, x: Tensor) -> Any:
    return conv(x)


@floats(
    conv=convolution(
        nn.Conv2d, padding_mode=oneof("zeros", "reflect", "replicate", "circular", weights=(5, 1, 1, 1))
    ),
    x=image(2, groups * channels),
)
def test_conv2d(conv: nn.Module, x: Tensor) -> Any:
    return conv(x)


@floats(conv=convolution(nn.Conv3d), x=image(3, groups * channels))
def test_conv3d(conv: nn.Module, x: Tensor) -> Any:
    return conv(x)


@floats(conv=convolution(nn.ConvTranspose2d), x=image(2, groups * channels))
def test_conv_transpose2d(conv: nn.Module, x: Tensor) -> Any:
    return conv(x)


@floats(
    norm=module(nn.BatchNorm2d, channels, momentum=nothing() | real(0.01, 0.9), affine=flag()),
    x=image(2),
    training=constant(True) | False,
)
def test_batch_norm(norm: nn.Module, x: Tensor, training: bool) -> Any:
    return norm.train(training)(x)


@floats(norm=module(nn.InstanceNorm2d, channels, affine=flag(), track_running_stats=flag()), x=image(2))
def test_instance_norm(norm: nn.Module, x: Tensor) -> Any:
    return norm(x)


@floats(norm=module(nn.GroupNorm, groups, groups * channels, affine=flag()), x=image(2, groups * channels))
def test_group_norm(norm: nn.Module, x: Tensor) -> Any:
    return norm(x)


@floats(
    norm=module(nn.LayerNorm, features + 2, elementwise_affine=flag(), bias=flag()),
    x=tensor(batch, length, features + 2),
)
def test_layer_norm(norm: nn.Module, x: Tensor) -> Any:
    return norm(x)


@floats(
    norm=module(nn.RMSNorm, features + 2, eps=real(1e-6, 1e-3), elementwise_affine=flag()),
    x=tensor(batch, length, features + 2),
)
def test_rms_norm(norm: nn.Module, x: Tensor) -> Any:
    return norm(x)


@floats(pool=pooling(nn.MaxPool2d), x=image(2))
def test_max_pool(pool: nn.Module, x: Tensor) -> Any:
    return pool(x)


@floats(pool=pooling(nn.AvgPool2d, count_include_pad=flag()), x=image(2))
def test_avg_pool(pool: nn.Module, x: Tensor) -> Any:
    return pool(x)


@floats(pool=module(nn.AdaptiveAvgPool2d, (integer(1, 5), integer(1, 5))), x=image(2))
def test_adaptive_avg_pool(pool: nn.Module, x: Tensor) -> Any:
    return pool(x)


@floats(
    resize=module(nn.Upsample, scale_factor=integer(1, 3), mode=oneof("nearest", "bilinear", "bicubic")),
    x=image(2),
)
def test_upsample(resize: nn.Module, x: Tensor) -> Any:
    return resize(x)


@floats(
    examples=40,
    activation=module(nn.ReLU)
    | module(nn.LeakyReLU, real(0, 0.5))
    | module(nn.PReLU)
    | module(nn.ELU, real(0.5, 2))
    | module(nn.GELU, approximate=nothing() | "tanh")
    | module(nn.SiLU)
    | module(nn.Sigmoid)
    | module(nn.Tanh)
    | module(nn.Softplus)
    | module(nn.Softmax, dim=integer(-1, 1))
    | module(nn.LogSoftmax, dim=integer(-1, 1)),
    x=tensor(batch, length, features, low=-4, high=4),
)
def test_activation(activation: nn.Module, x: Tensor) -> Any:
    return activation(x)


@floats(examples=5, dropout=module(nn.Dropout, real(0.1, 0.9)), x=tensor(64, features))
def test_dropout(dropout: nn.Module, x: Tensor) -> Any:
    return dropout(x)


@floats(
    table=module(nn.Embedding, length, features, padding_idx=nothing() | integer(0, length - 1)),
    tokens=tensor(batch, integer(1, 30), low=0, high=length - 1, dtype=torch.int64),
)
def test_embedding(table: nn.Module, tokens: Tensor) -> Any:
    return table(tokens)


@floats(
    loss=module(
        nn.CrossEntropyLoss,
        reduction=oneof("mean", "sum", "none"),
        ignore_index=nothing() | 0,
        label_smoothing=nothing() | real(0, 0.3),
    ),
    logits=tensor(length, features, low=-4, high=4),
    labels=tensor(length, low=0, high=features - 1, dtype=torch.int64),
)
def test_cross_entropy(loss: nn.Module, logits: Tensor, labels: Tensor) -> Any:
    return loss(logits, labels)


@floats(
    loss=module(nn.MSELoss) | module(nn.L1Loss) | module(nn.SmoothL1Loss) | module(nn.BCEWithLogitsLoss),
    x=tensor(length, features, low=-3, high=3),
    target=tensor(length, features, low=0, high=1, requires_grad=False),
)
def test_regression_loss(loss: nn.Module, x: Tensor, target: Tensor) -> Any:
    return loss(x, target)


@floats(examples=10, lstm=recurrent(nn.LSTM), x=tensor(integer(1, 5), batch, features))
def test_lstm(lstm: nn.Module, x: Tensor) -> Any:
    return lstm(x)


@floats(examples=10, gru=recurrent(nn.GRU), x=tensor(integer(1, 5), batch, features))
def test_gru(gru: nn.Module, x: Tensor) -> Any:
    return gru(x)


@floats(
    attention=module(nn.MultiheadAttention, heads * 8, heads, bias=flag(), batch_first=True),
    query=tensor(batch, length, heads * 8),
    memory=tensor(batch, integer(2, 12), heads * 8),
    need_weights=flag(),
)
def test_attention(attention: nn.Module, query: Tensor, memory: Tensor, **options: bool) -> Any:
    return attention(query, memory, memory, **options)


@floats(
    examples=10,
    layer=module(
        nn.TransformerEncoderLayer,
        heads * 8,
        heads,
        features,
        dropout=0.0,
        activation="gelu",
        norm_first=flag(),
    ),
    x=tensor(length, batch, heads * 8),
)
def test_transformer_layer(layer: nn.Module, x: Tensor) -> Any:
    return layer(x)
