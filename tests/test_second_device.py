import copy

import pytest
import torch
from second_device import on_second_device
from torch import nn


@on_second_device
def test_it_refuses_what_cuda_refuses(device):
    values = torch.arange(3.0, device=device)
    assert (values[torch.tensor([2, 0])] * torch.tensor(2.0)).tolist() == [4, 0]
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(3, device=device, generator=torch.Generator())
    torch.set_default_device(device)
    assert {torch.tensor([1]).device, torch.eye(2).device, nn.Linear(1, 1).weight.device} == {device}


@on_second_device
def test_a_step_gives_the_weights_that_it_gives_on_the_cpu(device):
    here = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(16, 2))
    there, images = copy.deepcopy(copy.deepcopy(here).to(device)), torch.randn(5, 3, 4, 4)
    for network, inputs in (here, images), (there, images.to(device)):
        network(inputs).square().mean().backward()
        torch.optim.SGD(network.parameters(), lr=0.1).step()
    moved = {name: tensor.cpu() for name, tensor in there.state_dict().items()}
    torch.testing.assert_close(moved, dict(here.state_dict()), atol=1e-3, rtol=1e-3)


def test_a_failure_reaches_pytest():
    @on_second_device
    def failing(device):
        torch.ones(2) + torch.ones(2, device=device)

    with pytest.raises((pytest.fail.Exception, RuntimeError), match="same device"):
        failing()
