"""The choice of device and precision."""

import pytest
import torch

from bbt_ipt.models.loading import pick_device
from bbt_ipt.models.precision import pick_dtype


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_auto_prefers_cuda_then_mps(monkeypatch, cuda, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(torch, "ones", lambda size, device: type("Placed", (), {"device": torch.device(device)}))
    assert pick_device("auto").type == expected


@pytest.mark.parametrize(
    ("device", "native", "expected"),
    [("cuda", True, torch.bfloat16), ("cuda", False, torch.float32), ("cpu", True, torch.float32)],
)
def test_auto_takes_bfloat16_only_on_a_gpu_that_has_it(monkeypatch, device, native, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native or including_emulation)
    assert pick_dtype("auto", torch.device(device)) == expected
