"""Faster convolutions change no result beyond rounding."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from ssdl_fastai.all import get_recipe
from ssdl_fastai.encoder import winograd
from ssdl_fastai.workflow.fitting import fit

CPU = torch.device("cpu")


@pytest.fixture
def taken(monkeypatch):
    """The shapes of the maps whose convolution was taken over."""
    shapes, apply = [], winograd._Winograd.apply
    monkeypatch.setattr(
        winograd._Winograd, "apply", lambda maps, weight: shapes.append(maps.shape) or apply(maps, weight)
    )
    return shapes


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(4, 4), (3, 14), (9, 6)])
def test_a_network_gets_the_same_gradients(shape, layout, taken):
    torch.manual_seed(0)
    others = [{"groups": 2}, {"dilation": 2}, {"padding_mode": "circular"}, {"stride": 2}]
    layers = [nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.SiLU(inplace=True), nn.Conv2d(64, 64, 3, padding=1)]
    layers += [nn.Conv2d(64, 64, 3, padding=other.get("dilation", 1), **other) for other in others]
    plain, maps = nn.Sequential(*layers).to(memory_format=layout), torch.randn(12, 64, *shape)
    with winograd.fast_convolutions(CPU, "float32"):
        (fast := deepcopy(plain))(maps).square().sum().backward()
    plain(maps).square().sum().backward()
    assert len(taken) == 2
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        assert torch.dist(ours.grad, theirs.grad) < 1e-4 * theirs.grad.norm()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_only_float32_fine_tuning_uses_them(precision, phantoms, tiny, taken):
    settings = tiny | {"size": 32, "epochs": 1, "steps_per_epoch": 1, "batch_size": 4, "guard": False}
    recipe = get_recipe("finetune", device="cpu", precision=precision, **settings)
    fit(phantoms.labelled, [], recipe, tells_unfamiliar=False)
    assert bool(taken) == (precision == "float32")
