"""The model test under which faults are planted: one training step, on the device and on the CPU."""

import copy
import os
from collections.abc import Callable
from typing import Any

import torch
from quick_imports import without_unused_packages
from torch import Tensor, nn

DEVICE = os.environ["NIGHTRIG_DEVICE"]
TOLERANCE = 1e-3
"""The allowed error of a tensor, as a share of its largest value."""

TIMM = ("test_resnet", "test_vit", "test_efficientnet", "test_convnext", "test_nfnet", "test_mambaout")
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TRANSFORMERS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 2, "n_head": 4}),
    "bert": ("BertForMaskedLM", _SIZES),
    "llama": ("LlamaForCausalLM", _SIZES | {"num_key_value_heads": 2}),
    "t5": ("T5ForConditionalGeneration", {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2}),
}

Step = Callable[[nn.Module, str], tuple[Tensor, Tensor]]
"""Runs a model on a device, and returns its logits and its loss."""


def build(name: str) -> tuple[nn.Module, Step]:
    """Returns a tiny model with random weights, and its step. Only the model's own library is imported."""
    torch.manual_seed(0)
    return _image_model(name) if name in TIMM else _text_model(name)


def _image_model(name: str) -> tuple[nn.Module, Step]:
    with without_unused_packages():
        import timm

    size = {"img_size": 64} if name == "test_vit" else {}
    model = timm.create_model(name, num_classes=10, **size).train()
    with torch.no_grad():  # Some blocks start with a factor of zero, which would hide what they compute.
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    images, labels = torch.randn(4, 3, 64, 64), torch.randint(10, (4,))

    def step(model: nn.Module, device: str) -> tuple[Tensor, Tensor]:
        logits = model(images.to(device))
        return logits, nn.functional.cross_entropy(logits, labels.to(device))

    return model, step


def _text_model(name: str) -> tuple[nn.Module, Step]:
    model_name, sizes = TRANSFORMERS[name]
    with without_unused_packages():
        import transformers

        kind = getattr(transformers, model_name)
    config = kind.config_class(vocab_size=99, decoder_start_token_id=0, **sizes)
    tokens, mask = torch.randint(1, 99, (2, 12)), torch.ones(2, 12, dtype=torch.long)
    mask[1, 9:] = 0

    def step(model: nn.Module, device: str) -> tuple[Tensor, Tensor]:
        ids = tokens.to(device)
        output = model(input_ids=ids, attention_mask=mask.to(device), labels=ids)
        return output.logits, output.loss

    return kind(config).eval(), step  # `eval` only turns dropout off.


def results(model: nn.Module, step: Step, device: str) -> list[Tensor]:
    """Returns the logits, the loss and all gradients of a copy of the model."""
    model = copy.deepcopy(model).to(device)
    logits, loss = step(model, device)
    loss.backward()
    gradients = [each.grad.cpu().flatten() for each in model.parameters() if each.grad is not None]
    return [logits.detach().cpu(), loss.detach().cpu(), torch.cat(gradients)]


def check(model: nn.Module, step: Step) -> None:
    """Asserts that the device gives the CPU's results."""
    for actual, expected in zip(results(model, step, DEVICE), results(model, step, "cpu"), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE * expected.abs().max().item())
