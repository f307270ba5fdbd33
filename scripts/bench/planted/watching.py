"""Measures CPU time and memory in a job that is watched, or in one that is not: python watching.py OUTPUT."""

import json
import resource
import sys
import time
from pathlib import Path

import torch
import training

MODELS = ("test_resnet", "test_vit", "gpt2", "llama")
STEPS = 20
CALLS = (20_000, 200_000)

figures: dict[str, float] = {"first step": 0, "steps": 0}
for name in MODELS:
    model, step = training.build(name)
    training.results(model, step, "cpu")  # This finishes the libraries' late imports.
    start = time.process_time()
    training.results(model, step, training.DEVICE)
    figures["first step"] += time.process_time() - start
    for _ in range(STEPS - 1):
        training.results(model, step, training.DEVICE)
    figures["steps"] += time.process_time() - start

if sys.argv[2:] == ["memory"]:
    weights = torch.ones(256, device=training.DEVICE, requires_grad=True)
    for call in range(1, max(CALLS) + 1):
        weights.neg()
        if call in CALLS:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            figures[str(call)] = pages * resource.getpagesize() / 1e6
Path(sys.argv[1]).write_text(json.dumps(figures))
