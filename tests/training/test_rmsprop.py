import copy

import pytest
import torch
from torch import nn

from gcu_zoo.training.rmsprop import RMSprop


@pytest.mark.parametrize("extras", [{}, {"momentum": 0.9}, {"weight_decay": 0.1}])
def test_it_takes_the_steps_of_torchs_rmsprop(extras):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Conv2d(5, 2, 1)).to(memory_format=torch.channels_last)
    ours[1].bias.requires_grad_(False)
    theirs, images = copy.deepcopy(ours), torch.randn(4, 3, 6, 6)
    for network, kind in (ours, RMSprop), (theirs, torch.optim.RMSprop):
        optimizer = kind(network.parameters(), 1e-3, alpha=0.9, eps=1e-7, **extras)
        for _ in range(60):
            optimizer.zero_grad()
            optimizer.step(lambda network=network: network(images).sub(5).square().mean().backward())
            optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_dead_units_average_never_becomes_subnormal():
    weight = nn.Parameter(torch.ones(3))
    optimizer = RMSprop([weight], alpha=0.9, eps=1e-7)
    for step in range(1000):
        weight.grad = torch.full((3,), float(step == 0))
        optimizer.step()
        assert optimizer.state[weight]["square_avg"].min() >= torch.finfo().tiny
