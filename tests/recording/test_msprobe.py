import math
import tarfile

import pytest
import torch

from nightrig.parity.recording.formats import read_recording
from nightrig.parity.recording.rebuild import rebuild
from support.recordings import dumped, forward, parity, rows, write_dump


def test_the_oddities_of_a_dump_replay(tmp_path, examine):
    x = dumped(20, 30, requires_grad=True)
    whole = {"type": "slice", "value": [None, None, 2]}
    data = {
        "Functional.softmax.0.forward": forward(dumped(20, 30, low=-math.inf, Mean=-math.inf), dim=-1),
        "Tensor.to.0.forward": forward(x, {}, output=[dumped(20, 30, dtype="bfloat16")]),
        "Tensor.masked_fill.0.forward": forward(x, dumped(30, dtype="bool", low=False, high=True), -math.inf),
        "Functional.cross_entropy.0.forward": forward(x, dumped(20, dtype="int64", low=-100, high=29)),
        "Functional.relu.0.forward": forward(x, inplace=True),
        "Functional.relu.0.backward": {"input": [dumped(20, 30)]},
        "Torch.split.0.forward": forward(x, 10),
        "Torch.split.0.backward": {"input": [None, dumped(10, 30)]},
        "Torch.linalg.norm.0.forward": forward(x, dtype={"type": "torch.dtype", "value": "torch.float64"}),
        "Tensor.__getitem__.0.forward": forward(x, [{"type": "ellipsis"}, whole]),
        "Tensor.view.0.forward": forward(x, {"type": "torch.Size", "value": [600]}),
        "Torch.ones.0.forward": forward(3, device={"type": "torch.device", "value": "npu:None"}),
        "Torch.clone.0.forward": forward(
            x, memory_format={"type": "torch.memory_format", "format": "torch.contiguous_format"}
        ),
    }
    calls = read_recording(write_dump(tmp_path, data)).calls
    assert [(each.name, examine(each).message) for each in calls] == [(each.name, "") for each in calls]
    assert [each.name for each in calls if each.phase == "backward"] == ["Functional.relu.0", "Torch.split.0"]
    logits = rebuild(calls[0], mixed=False).args[0]
    assert logits.isneginf().any() and logits.softmax(-1).isfinite().all()


def test_drawn_values_have_the_dumped_mean_and_norm(tmp_path):
    entry = dumped(10_000, low=-50.0, high=50.0, Mean=3.0, Norm=math.sqrt(10_000 * (9 + 4)))
    (call,) = read_recording(write_dump(tmp_path, {"Torch.sin.0.forward": forward(entry)})).calls
    (drawn,) = rebuild(call, mixed=False).args
    assert (drawn.mean().item(), drawn.std().item()) == pytest.approx((3, 2), rel=0.1)
    assert (drawn.min().item(), drawn.max().item()) == (-50, 50)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_tensor_mode_loads_tensors_and_runs_no_code(tmp_path, examine):
    folder, real = tmp_path / "dump_tensor_data", torch.randn(3)
    folder.mkdir()
    for name, value in (("real", real), ("code", Touches(tmp_path / "ran")), ("other", torch.ones(4))):
        torch.save(value, folder / f"{name}.pt")
    data = {
        f"Torch.sin.{index}.forward": forward(dumped(3, data_name=f"{name}.pt"))
        for index, name in enumerate(("real", "code", "other"))
    }
    calls = read_recording(write_dump(tmp_path, data)).calls
    assert torch.equal(rebuild(calls[0], mixed=False).args[0], real)
    assert [examine(each).status for each in calls] == ["passed", "not comparable", "not comparable"]
    assert not (tmp_path / "ran").exists()


def test_a_small_tensor_dump_replays_from_its_folder(tmp_path):
    rank = tmp_path / "dump" / "step0" / "rank0"
    (rank / "dump_tensor_data").mkdir(parents=True)
    for name in ("x", "grad"):
        torch.save(torch.randn(2, 3), rank / "dump_tensor_data" / f"{name}.pt")
    data = {
        "Functional.gelu.0.forward": forward(dumped(2, 3, data_name="x.pt", requires_grad=True)),
        "Functional.gelu.0.backward": {"input": [dumped(2, 3, data_name="grad.pt")]},
    }
    write_dump(rank, data)
    assert parity("replay", tmp_path / "dump", "--device", "cpu", "--out", tmp_path / "out").returncode == 0
    found = [(row["phase"], row["status"], row["values"]) for row in rows(tmp_path / "out")]
    assert found == [("forward", "passed", "real"), ("backward", "passed", "real")]


def test_what_msprobe_misjudges_is_judged_rightly(tmp_path, sim):
    large = dumped(100_000)
    matrix = dumped(100, 100, requires_grad=True)
    data = {
        "Torch.sin.0.forward": forward(large),  # one NaN
        "Torch.cos.0.forward": forward(large),  # one element off
        "Torch.neg.0.forward": forward(dumped(100_000, low=0.9e-4, high=1.1e-4)),  # small values, doubled
        "Torch.exp.0.forward": forward(dumped(100_000, dtype="bfloat16")),  # rounded correctly
        "Torch.aminmax.0.forward": forward(matrix, dim=0),  # only the first output is wrong
        "Torch.erf.0.forward": forward(large),  # missing on the device
        "Torch.var_mean.0.forward": forward(matrix, 0),  # two outputs, and a wrong gradient
        "Torch.var_mean.0.backward": {"input": [dumped(100), dumped(100)]},
    }
    faults = "nan:sin,element:cos,scale:neg:by=2,element:aminmax,missing:erf,scale:mul:when=backward"
    env = {**sim, "NIGHTRIG_SIM_FAULTS": faults}
    done = parity("replay", write_dump(tmp_path, data), "--device", "sim", "--out", tmp_path / "out", env=env)
    assert done.returncode == 1
    assert [row["status"] for row in rows(tmp_path / "out")] == [
        *("wrong", "wrong", "wrong", "passed", "wrong", "unsupported", "passed", "wrong")
    ]


@pytest.mark.parametrize("mode", ["statistics", "tensor"])
def test_real_dumps_replay(shared, tmp_path, sim, mode):
    dump = shared / "parity" / "msprobe-dump.json"
    if mode == "tensor":
        dump = tmp_path / "dump"
        with tarfile.open(shared / "parity" / "msprobe-tensor-dump.tar.gz") as archive:
            archive.extractall(dump, filter="data")
    assert parity("replay", dump, "--device", "sim", "--out", tmp_path / "out", env=sim).returncode == 0
    results = rows(tmp_path / "out")
    assert [row["status"] for row in results] == ["passed"] * 41
    assert {row["values"] for row in results} == {"real" if mode == "tensor" else "drawn"}
