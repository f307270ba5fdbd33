import pytest


@pytest.fixture
def on_cpu(monkeypatch, tmp_path):
    """Names the CPU as the device under test, and gives the folder for reproducers."""
    monkeypatch.setenv("NIGHTRIG_DEVICE", "cpu")
    monkeypatch.setenv("NIGHTRIG_ARTIFACTS", str(tmp_path))
    return tmp_path
