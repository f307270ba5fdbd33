"""Two training steps of a small image model and a small language model, to try recording on.

nightrig parity record --out step -- python examples/recording/train.py [DEVICE]
nightrig parity replay step --device npu
"""

import sys

import torch
from torch import nn

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
torch.manual_seed(0)

image_model = nn.Sequential(
    nn.Conv2d(3, 8, 3, padding=1),
    nn.BatchNorm2d(8),
    nn.ReLU(inplace=True),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Dropout(0.1),
    nn.Linear(8 * 8 * 8, 10),
)
language_model = nn.Sequential(
    nn.Embedding(100, 32),
    nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, activation="gelu", batch_first=True),
    nn.Linear(32, 100),
    nn.Flatten(0, 1),
)
padded_labels = torch.randint(100, (128,)).masked_fill(torch.rand(128) < 0.3, -100)

for model, inputs, labels, optimizer_type in (
    (image_model, torch.randn(4, 3, 16, 16), torch.randint(10, (4,)), torch.optim.SGD),
    (language_model, torch.randint(100, (4, 32)), padded_labels, torch.optim.AdamW),
):
    optimizer = optimizer_type(model.to(device).parameters(), lr=0.01)
    for _ in range(2):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.4f}")
