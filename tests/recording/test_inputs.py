"""Statistics must give inputs that the operator accepts, and for which it has one right answer."""

import json
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn import functional

from nightrig.parity.recording import formats
from nightrig.parity.recording.allowlist import resolve
from nightrig.parity.recording.rebuild import rebuild
from nightrig.parity.recording.recorded_calls import Unreplayable
from nightrig.parity.recording.recorder import Recorder, RecordingMode
from support.recordings import call, tensor, write_recording


@pytest.fixture
def recorded(tmp_path):
    def record(function, *args):
        formats.create_folder(tmp_path, tensors=False)
        with RecordingMode(Recorder(tmp_path, 0)):
            function(*args)
        return formats.read_folder(tmp_path).calls

    torch.manual_seed(0)
    return record


@pytest.fixture
def redrawn(recorded):
    return lambda original: rebuild(recorded(torch.clone, original)[0], mixed=False).args[0]


def test_labels_keep_their_ignore_index_and_nothing_else_negative(redrawn):
    labels = redrawn(torch.randint(50, (5000,)).masked_fill(torch.rand(5000) < 0.3, -100))
    assert {-100, *range(5, 50)} <= set(labels.tolist()) <= {-100, *range(50)}
    assert 0.2 < (labels == -100).float().mean() < 0.4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_probabilities_and_variances_stay_in_range(redrawn, dtype):
    original = torch.randn(300, 300).softmax(-1).to(dtype)
    drawn = redrawn(original)
    assert drawn.dtype == dtype and original.min() <= drawn.min() and drawn.max() <= original.max()
    assert drawn.median().item() == pytest.approx(original.median().item(), rel=0.2)


@pytest.mark.parametrize("masked", [0.0, -math.inf, torch.finfo(torch.float32).min])
def test_masks_and_relu_outputs_keep_their_share_in_every_column(redrawn, masked):
    original = torch.rand(512, 512) + 1
    original[:, ::2] = masked
    drawn = redrawn(original)
    assert 0.4 < (drawn == masked).float().mean() < 0.6
    assert not drawn.isnan().any()


def test_offsets_stay_in_order(redrawn):
    offsets = redrawn(torch.arange(0, 1000, 5))
    assert (offsets.diff() >= 0).all() and offsets[[0, -1]].tolist() == [0, 995]


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int64, torch.complex64, torch.float8_e4m3fn]
)
@pytest.mark.parametrize("count", [0, 5, 500])
def test_every_kind_of_dtype_comes_back(redrawn, dtype, count):
    drawn = redrawn(torch.ones(count).to(dtype))
    assert (drawn.dtype, drawn.shape) == (dtype, (count,))


def test_the_widest_integers_do_not_overflow(redrawn):
    drawn = redrawn(torch.tensor([0, 2**63 - 1]).repeat(100))
    assert (drawn.min().item(), drawn.max().item()) == (0, 2**63 - 1)


def test_no_two_rows_of_a_large_tensor_are_alike(redrawn):
    assert len(redrawn(torch.randn(2048, 1024))[:, :4].unique(dim=0)) == 2048


def test_layout_is_kept(redrawn):
    original = torch.randn(4, 8, 9, 9).contiguous(memory_format=torch.channels_last)[:, 1:]
    drawn = redrawn(original)
    assert (drawn.shape, drawn.stride(), drawn.storage_offset()) == (original.shape, original.stride(), 1)


def test_no_place_is_written_twice(recorded):
    x, order = torch.zeros(100, 100), torch.randperm(100)
    rows = torch.rand(100, 100).argsort()
    scatter, copy, put = (
        rebuild(each, mixed=False).args
        for each in recorded(
            lambda: (x.scatter(1, rows, x), x.index_copy(0, order, x), x.index_put((order, order), x[0]))
        )
        if "select" not in each.op
    )
    assert (scatter[2].sort().values == torch.arange(100)).all()
    assert sorted(copy[2].tolist()) == list(range(100))
    assert len(set(zip(*(index.tolist() for index in put[1]), strict=True))) == 100


@pytest.mark.parametrize(
    ("function", "public"),
    [
        (lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True), "scaled_dot_product"),
        (lambda x: functional.max_pool2d(x, 2), "max_pool2d_with_indices"),
        (lambda x: functional.adaptive_max_pool2d(x, (3, 2)), "adaptive_max_pool2d"),
        (lambda x: functional.layer_norm(x, [8]), "layer_norm"),
        (torch.nn.GroupNorm(2, 4), "group_norm"),
        (torch.nn.BatchNorm2d(4), "batch_norm"),
        (torch.nn.BatchNorm2d(4).eval(), "batch_norm"),
        (functional.logsigmoid, "log_sigmoid"),
    ],
)
def test_saved_state_is_computed_anew_through_the_public_operator(recorded, examine, function, public):
    x = torch.randn(2, 4, 8, 8, requires_grad=True)
    found = recorded(lambda: function(x).sum().backward())
    results = [examine(each) for each in found if "empty" not in each.op]
    assert {result.status for result in results} == {"passed"}
    assert any(f"replayed as the gradient of aten.{public}" in result.message for result in results)


def test_calls_recorded_on_other_devices_replay_without_them(tmp_path, examine):
    x, channel, query = tensor(2, 4, 8, 8), tensor(4, between=(0.5, 1)), tensor(2, 4, 8, 8)
    seed = tensor(dtype="int64")
    recording = write_recording(
        tmp_path,
        call("aten.cudnn_batch_norm.default", x, *[channel] * 4, True, 0.1, 1e-5),
        call("aten.cudnn_batch_norm_backward.default", x, x, *[channel] * 5, 1e-5, tensor(0, dtype="uint8")),
        call(
            "aten._scaled_dot_product_efficient_attention.default", query, query, query, None, True, 0.0, True
        ),
        call(
            "aten._scaled_dot_product_efficient_attention_backward.default",
            *(query, query, query, query, x, query, tensor(2, 4, 32), seed, seed, 0.0, [True] * 4),
        ),
        call("aten.matmul_backward.default", x, x, x, [True, True]),
        call("aten.linear_backward.default", x, x, tensor(8, 8), [True, True, False]),
        call("aten._cudnn_rnn_flatten_weight.default", [x]),
    )
    statuses = [examine(each).status for each in formats.read_folder(recording).calls]
    assert statuses == [*["passed"] * 6, "not comparable"]


@pytest.mark.parametrize(
    "name",
    [
        "aten.from_file.default",
        "aten.save.default",
        "aten._print.default",
        "aten.warn.default",
        "aten.manual_seed.default",
        "aten.set_.source_Storage",
        "aten.add.__class__",
        "aten.add.Tensor.op",
        "Aten.from_file",
        "Aten.save",
        "Torch.load",
        "Torch.save",
        "Torch.from_file",
        "Torch.hub.load",
        "Torch.os.system",
        "Torch.compile",
        "Torch.manual_seed",
        "Torch.set_default_dtype",
        "Torch.ops.load_library",
        "VF.from_file",
        "Functional.torch",
        "Functional.warnings",
        "Tensor.__class__",
        "Tensor.__setattr__",
        "Tensor.__reduce_ex__",
        "Tensor.share_memory_",
        "Tensor.apply_",
        "Tensor.backward",
        "Distributed.all_reduce",
        "c10d.allreduce_.default",
        "NPU.npu_fusion_attention",
        "os.system",
        "Torch.",
        "aten.",
    ],
)
def test_only_operators_that_compute_are_allowed(name):
    with pytest.raises(Unreplayable, match="not among the operators"):
        resolve(name)


@pytest.mark.parametrize(
    "name",
    [
        "aten.gelu.default",
        "aten.div.Tensor_mode",
        "aten._foreach_add_.List",
        "aten.ones.default",
        "Aten.add",
        "Aten.add.Tensor",
        "Torch.linalg.norm",
        "Torch.einsum",
        "Functional.interpolate",
        "Functional.conv2d",
        "Functional.pad",
        "Functional.gelu",
        "VF.lstm",
        "Tensor.__radd__",
        "Tensor.__iadd__",
        "Tensor.__and__",
        "Tensor.__rsub__",
        "Tensor.add_",
        "Tensor.half",
        "Tensor.to",
    ],
)
def test_ordinary_operators_are_allowed(name):
    assert callable(resolve(name))


def test_copies_are_replayed_as_blocking(recorded):
    x = torch.ones(3)
    copy, cast = recorded(lambda: (x.copy_(x, non_blocking=True), x.to(torch.float64, non_blocking=True)))
    assert rebuild(copy, mixed=False).args[2] is rebuild(cast, mixed=False).kwargs["non_blocking"] is False


def test_a_tensor_file_of_the_wrong_size_is_not_compared(tmp_path, examine):
    write_recording(tmp_path, call("aten.sin.default", tensor(100, file="short")))
    (tmp_path / "tensors").mkdir()
    (tmp_path / "tensors" / "short").write_bytes(bytes(8))
    assert "does not have the size" in examine(formats.read_folder(tmp_path).calls[0]).message


def test_a_process_says_when_it_reaches_the_limit(recorded, tmp_path, monkeypatch):
    monkeypatch.setattr("nightrig.parity.recording.recorder.MAX_CALLS", 2)
    assert len(recorded(lambda: [torch.ones(size) for size in range(9)])) == 2
    assert json.loads(next(tmp_path.glob("calls-*")).read_text().splitlines()[-1]) == {"truncated": 2}
    assert formats.read_folder(tmp_path).truncated


@pytest.mark.parametrize(
    ("loss", "shape", "target"),
    [
        (partial(F.nll_loss, weight=torch.tensor([1.0, 2, 3])), (2, 3), [0, 2]),
        (F.nll_loss, (1, 3, 1, 2), [[[0, 2]]]),
        (F.multilabel_margin_loss, (1, 3), [[2, -1, 0]]),
    ],
)
def test_a_loss_is_replayed_without_the_state_that_its_device_saved(recorded, examine, loss, shape, target):
    x, target = torch.randn(shape, requires_grad=True), torch.tensor(target)
    (call,) = [each for each in recorded(lambda: loss(x, target).backward()) if "_backward" in each.op]
    saved = replace(call.args[-1], values=(0.0,) * len(call.args[-1].values))
    call = replace(call, args=(*call.args[:-1], saved))
    rebuilt = rebuild(call, mixed=False)
    assert torch.equal(rebuilt.function(*rebuilt.args, **rebuilt.kwargs), loss(x, target))
    assert examine(call).status == "passed"
