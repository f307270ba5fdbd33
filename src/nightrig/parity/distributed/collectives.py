"""The checks that each rank runs. Each returns the device's result, and the right one from the CPU.

Every rank can compute every other rank's input, so it knows the right result without a collective. The
inputs are small whole numbers, whose sums are exact in any order and in half precision.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

Compared = tuple[Tensor, Tensor]

_LENGTH = 24
_LARGE = (1 << 20) + 7
"""Libraries split a large tensor into chunks. This length leaves a partial one."""
_TOLERANCE = 1e-5
"""DDP divides by the number of ranks, which rounds unless that is a power of two."""


def problem(device: str, check: Callable[..., Compared], *arguments: object) -> str:
    """Runs a check in this rank. Returns what is wrong with its result, or an empty string."""
    result, expected = check(device, *arguments)
    actual, expected = result.cpu().flatten().double(), expected.flatten().double()
    if actual.shape != expected.shape:
        return f"it has {len(actual)} elements, expected {len(expected)}"
    tolerance = _TOLERANCE * float(expected.abs().max())
    wrong = (~torch.isclose(actual, expected, rtol=0, atol=tolerance)).nonzero().flatten().tolist()
    if not wrong:
        return ""
    example = f"[{wrong[0]}] is {actual[wrong[0]]:g}, expected {expected[wrong[0]]:g}"
    return f"{len(wrong)} of {len(actual)} elements differ; {example}"


def _inputs(length: int = _LENGTH) -> Tensor:
    """Returns one row for each rank."""
    ranks = torch.arange(dist.get_world_size())[:, None]
    return ((torch.arange(length) + 7 * ranks) % 31 + 1).float()


def _own(inputs: Tensor, device: str) -> Tensor:
    return inputs[dist.get_rank()].to(device, copy=True)


def all_reduce(device: str, dtype: str) -> Compared:
    tensor = _own(_inputs().to(getattr(torch, dtype)), device)
    dist.all_reduce(tensor)
    return tensor, _inputs().sum(0)


def all_reduce_max(device: str) -> Compared:
    tensor = _own(_inputs(), device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor, _inputs().amax(0)


def all_reduce_large(device: str) -> Compared:
    inputs = _inputs(_LARGE)
    tensor = _own(inputs, device)
    dist.all_reduce(tensor, async_op=True).wait()
    return tensor, inputs.sum(0)


def all_reduce_in_subgroup(device: str) -> Compared:
    """Sums over the last two ranks. The other ranks' tensors must stay as they are."""
    members = list(range(dist.get_world_size()))[-2:]
    group, tensor = dist.new_group(members), _own(_inputs(), device)
    if dist.get_rank() not in members:
        return tensor, _own(_inputs(), "cpu")
    dist.all_reduce(tensor, group=group)
    return tensor, _inputs()[members].sum(0)


def broadcast(device: str) -> Compared:
    tensor = _own(_inputs(), device)
    dist.broadcast(tensor, dist.get_world_size() - 1)
    return tensor, _inputs()[-1]


def all_gather(device: str) -> Compared:
    parts = [torch.zeros(_LENGTH, device=device) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, _own(_inputs(), device))
    return torch.stack(parts), _inputs()


def reduce_scatter(device: str) -> Compared:
    inputs = _inputs(dist.get_world_size() * _LENGTH)
    share = torch.zeros(_LENGTH, device=device)
    dist.reduce_scatter(share, list(torch.split(_own(inputs, device), _LENGTH)))
    return share, torch.split(inputs.sum(0), _LENGTH)[dist.get_rank()]


def all_to_all(device: str) -> Compared:
    inputs = _inputs(dist.get_world_size() * _LENGTH)
    received = torch.zeros(inputs.shape[1], device=device)
    dist.all_to_all_single(received, _own(inputs, device))
    return received, torch.split(inputs, _LENGTH, dim=1)[dist.get_rank()]


def send_and_recv(device: str) -> Compared:
    """Passes a tensor to the next rank, in a ring."""
    rank, size = dist.get_rank(), dist.get_world_size()
    sent, received = _own(_inputs(), device), torch.zeros(_LENGTH, device=device)
    transfers = [
        dist.P2POp(dist.isend, sent, (rank + 1) % size),
        dist.P2POp(dist.irecv, received, (rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    return received, _inputs()[rank - 1]


def ddp_step(device: str) -> Compared:
    """Compares the weights after a step of DDP with those of one process that has the whole batch."""
    batches = (_inputs(4 * 8) % 5 - 2).view(-1, 4, 8)
    # Each rank starts from other weights. DDP must replace them with those of rank 0.
    model = nn.parallel.DistributedDataParallel(_model(seed=dist.get_rank()).to(device))
    return _step(model, _own(batches, device)), _step(_model(seed=0), batches.flatten(0, 1))


def _model(seed: int) -> nn.Module:
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weights in model.parameters():
            weights.copy_(torch.randint(-2, 3, weights.shape, generator=generator))
    return model


def _step(model: nn.Module, batch: Tensor) -> Tensor:
    """Returns all weights after one step of gradient descent."""
    model(batch).sum(1).mean().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return torch.cat([weights.detach().flatten() for weights in model.parameters()])
