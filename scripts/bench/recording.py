"""What recording costs a training step, beside the plain step and beside msprobe where it is installed.

MSPROBE_PYTHON may name another interpreter that has mindstudio-probe and the same torch.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import Seconds, median, row

STEPS = 4
ROUNDS = 2


def resnet18():
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self, before, width):
            super().__init__()
            stride = width // before
            self.main = nn.Sequential(
                *normed(before, width, 3, stride), nn.ReLU(True), *normed(width, width, 3, 1)
            )
            self.skip = nn.Sequential(*(normed(before, width, 1, stride) if stride > 1 else ()))

        def forward(self, x):
            return (self.main(x) + self.skip(x)).relu()

    def normed(before, width, kernel, stride):
        return nn.Conv2d(before, width, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(width)

    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    model = nn.Sequential(
        *(*normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)),
        *map(Block, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    return model, optimizer, torch.randn(4, 3, 224, 224), torch.randint(1000, (4,))


def transformer():
    import torch
    from torch import nn

    layers = (nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu", batch_first=True) for _ in range(6))
    model = nn.Sequential(nn.Embedding(8192, 256), *layers, nn.Linear(256, 8192), nn.Flatten(0, 1))
    tokens = torch.randint(8192, (4, 128))
    return model, torch.optim.AdamW(model.parameters()), tokens, tokens.flatten()


MODELS = {"ResNet-18": resnet18, "6-layer transformer": transformer}


def train(dump_path=None):
    """Prints the wall and CPU seconds of each model's steps."""
    import torch

    debugger = None
    if dump_path:
        from msprobe.pytorch import PrecisionDebugger

        debugger = PrecisionDebugger(task="statistics", dump_path=dump_path, level="L1")
    seconds = {name: [] for name in MODELS}
    for name, build in MODELS.items():
        model, optimizer, inputs, labels = build()
        for _ in range(STEPS):
            start, cpu = time.perf_counter(), time.process_time()
            if debugger:
                debugger.start()
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            if debugger:
                debugger.stop()
                debugger.step()
            seconds[name].append((time.perf_counter() - start, time.process_time() - cpu))
    print("\n" + json.dumps(seconds))


def timed(*command):
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))


def main():
    peer = os.environ.get("MSPROBE_PYTHON", sys.executable)
    has_peer = subprocess.run([peer, "-c", "import msprobe"], capture_output=True).returncode == 0
    runs = {"plain": [], "recorded": [], "msprobe": []}
    program = sys.executable, __file__, "train"
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            record = sys.executable, "-m", "nightrig.parity", "record", "--out", Path(folder, "ours"), "--"
            runs["plain"].append(timed(*program))
            runs["recorded"].append(timed(*record, *program))
            if has_peer:
                runs["msprobe"].append(timed(peer, *program[1:], Path(folder, "theirs")))

    def typical(kind, name, steps):
        return median([Seconds(*step) for run in runs[kind] for step in run[name][steps]])

    for name in MODELS:
        for label, steps in (("first step", slice(1)), ("later steps", slice(1, None))):
            ours = typical("recorded", name, steps)
            row(f"recording {name}, {label}, against none", ours, typical("plain", name, steps), 2)
            if has_peer:
                row(f"recording {name}, {label}, against msprobe", ours, typical("msprobe", name, steps), 1)


if __name__ == "__main__":
    train(*sys.argv[2:]) if sys.argv[1:2] == ["train"] else main()
