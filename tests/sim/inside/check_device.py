"""The healthy device. test_sim.py runs this file in a process that has it."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only


def test_device_module():
    assert torch.sim.is_available()
    assert torch.sim.device_count() == 8
    assert "simulated" in torch.sim.get_device_name()
    with torch.sim.device("sim:7"):
        assert torch.sim.current_device() == 7
    assert torch.sim.current_device() == 0
    with pytest.raises(RuntimeError, match="invalid device ordinal 8"):
        torch.ones(1, device="sim:8")


def test_torch_accelerator():
    x = torch.ones(100, device=torch.accelerator.current_accelerator())
    torch.accelerator.synchronize()
    assert x.is_sim
    assert torch.accelerator.memory_allocated() >= 400


def test_an_encoder_takes_padded_batches():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False, False, False]])
    with torch.inference_mode():
        expected = encoder(x, src_key_padding_mask=padding)
        found = encoder.sim()(x.sim(), src_key_padding_mask=padding.sim())
    assert_close(found.cpu()[~padding], expected[~padding])


def test_moving_a_module_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    values = weight.tolist()
    for device in ("sim", "cpu"):
        model.to(device)(torch.ones(2, device=device)).sum().backward()
        assert model[0].weight is model[1].weight is weight
        assert (weight.device.type, weight.grad.device.type, weight.tolist()) == (device, device, values)
    assert model.sim().to("meta")[0].weight.is_meta


def test_views_and_resizes_share_memory():
    x = torch.zeros(2, 3, device="sim")
    row = x[1]
    row += 1
    assert type(x) is torch.Tensor
    assert x.tolist() == [[0, 0, 0], [1, 1, 1]]
    x.resize_(1000).fill_(2)
    assert row.tolist() == [2, 2, 2]
    out = torch.empty(0, device="sim")
    assert torch.add(row, 1, out=out) is out
    assert out.tolist() == [3, 3, 3]
    out.untyped_storage().resize_(400)
    assert out.as_strided((100,), (1,))[:3].tolist() == [3, 3, 3]


def test_copies_and_files():
    x = torch.arange(6.0, device="sim").view(2, 3).t()
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for other in (copy.deepcopy(x), torch.load(file), pickle.loads(pickle.dumps(x))):
        assert other.is_sim
        assert other.data_ptr() != x.data_ptr()
        assert other.stride() == x.stride()
        assert torch.equal(other, x)
    assert x.to("cpu", non_blocking=True).tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_data_loader_may_pin_memory():
    batches = torch.utils.data.DataLoader(torch.arange(4), batch_size=2, pin_memory=True)
    assert [batch.to("sim", non_blocking=True).tolist() for batch in batches] == [[0, 1], [2, 3]]


def test_memory_is_counted_and_freed():
    before = torch.sim.memory_allocated()
    torch.sim.reset_peak_memory_stats()
    x = torch.empty(1000, device="sim")[10:]
    assert torch.sim.memory_allocated() == before + 4000
    del x
    assert torch.sim.memory_allocated() == before
    assert torch.sim.max_memory_allocated() == before + 4000
    assert torch.sim.memory_stats()["allocated_bytes.all.peak"] == before + 4000


def test_random_numbers_are_the_devices_own():
    torch.manual_seed(1)
    cpu_state, state = torch.get_rng_state(), torch.sim.get_rng_state()
    first = torch.rand(9, device="sim")
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert not torch.equal(first.cpu(), torch.rand(9))
    assert not torch.equal(first, torch.rand(9, device="sim"))
    torch.sim.set_rng_state(state)
    assert torch.equal(first, torch.rand(9, device="sim"))
    torch.manual_seed(1)
    assert torch.equal(first, torch.rand(9, device="sim"))


def test_mixed_devices_are_refused_as_on_a_gpu():
    x = torch.ones(3, device="sim")
    assert (x + torch.tensor(1.0)).tolist() == [2, 2, 2]
    assert x[torch.tensor([0, 1])].tolist() == [1, 1]
    for call in (
        lambda: x + torch.ones(3),
        lambda: torch.cat([x, torch.ones(3)]),
        lambda: torch.ones(3)[x.long()],
        lambda: torch.tensor(1.0).add_(x[0]),
        lambda: nn.Linear(3, 3)(x),
        lambda: nn.Embedding(3, 3).sim()(torch.tensor([0])),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            call()


def test_autocast():
    x = torch.ones(2, 2, device="sim")
    with torch.autocast("sim", torch.bfloat16):
        assert (x @ x).dtype == torch.bfloat16
        assert (x @ x).softmax(0).dtype == torch.float32
    with torch.autocast("cpu"):
        assert (x @ x).dtype == torch.float32


MODELS = {
    "cnn": (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2)), (2, 3, 8, 8)),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0), (3, 2, 8)),
    "lstm": (lambda: nn.LSTM(3, 4, bidirectional=True), (5, 2, 3)),
    "gru": (lambda: nn.GRU(3, 4), (5, 2, 3)),
}


@pytest.mark.parametrize("name", MODELS)
def test_training_matches_the_cpu(name):
    torch.manual_seed(0)
    build, shape = MODELS[name]
    model, data = build(), torch.randn(shape)

    def trained(model, data):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(2):
            tree_leaves(model(data))[0].sin().mean().backward()
            optimizer.step()
        return model.state_dict()

    assert_close(trained(copy.deepcopy(model).sim(), data.sim()), trained(model, data), check_device=False)


CALLS = {
    "wrapped number": lambda x: torch.take_along_dim(x, torch.tensor([[0, 2]], device=x.device).t(), 1),
    "conjugate view": lambda x: torch.polar(x.abs(), x).conj().imag,
    "zero tensor": lambda x: x.sgn() + x,
    "several results": lambda x: torch.linalg.svd(x, full_matrices=False)[1],
    "list of results": lambda x: torch._foreach_mul(x.unbind(), 2),
    "index_put": lambda x: x.index_put((x > 0,), torch.tensor(1.0)),
    "no elements": lambda x: x[:0].exp().sum(0),
}


@pytest.mark.parametrize("name", CALLS)
def test_awkward_calls_match_the_cpu(name):
    def both_ways(x):
        outputs = tree_leaves(CALLS[name](x.requires_grad_()))
        return outputs, torch.autograd.grad(sum(output.sum() for output in outputs), x)

    x = torch.randn(2, 3, generator=torch.Generator().manual_seed(0))
    found = both_ways(x.sim())
    assert all(tensor.is_sim for tensor in tree_leaves(found))
    assert_close(tree_map_only(torch.Tensor, torch.Tensor.cpu, found), both_ways(x))
