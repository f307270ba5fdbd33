description: A few seconds of arithmetic and training on the device, to see that a host works at all.
install: [numpy]
commands:
  matmul: |
    python - <<'PYTHON'
    import torch
    a, b = torch.randint(-4, 5, (2, 64, 64)).float()
    torch.testing.assert_close((a.to("{{ device }}") @ b.to("{{ device }}")).cpu(), a @ b)
    PYTHON
  training: |
    python - <<'PYTHON'
    import torch
    torch.manual_seed(0)
    x = torch.randn(64, 8).to("{{ device }}")
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 1)).to(x.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    losses = []
    for _ in range(50):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    first, last = losses[0].item(), losses[-1].item()  # Only now: a lazy device compiles for each read.
    assert last < first / 4, f"the loss went from {first} to {last}"
    PYTHON
timeout: {test: 5m, job: 15m}
min_tests: 2
baseline: baselines/builtin/smoke.yaml
