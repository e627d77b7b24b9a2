import pytest
import torch
from torch import nn

import gcu_zoo
from gcu_zoo.training.muon import orthogonalise


def optimizer_for(network, name="muon", **arguments):
    return gcu_zoo.Classifier(optimizer=name, lr=0.01, **arguments).optimization.build(network)


def take_steps(network, optimizer, steps=5):
    for step in range(steps):
        for parameter in network.parameters():
            gradient = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(step))
            parameter.grad = torch.empty_like(parameter).copy_(gradient)
        optimizer.step()


@pytest.mark.parametrize("shape", [(8, 40), (40, 8), (1, 9)])
@pytest.mark.parametrize("scale", [1e-8, 1, 1e6])
def test_only_the_singular_values_change(shape, scale):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = left * torch.logspace(0, -2, min(shape)) * scale @ right
    values = left.T @ orthogonalise(matrix) @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-3, rtol=0)
    assert values.diag().min() > 0.65 and values.diag().max() < 1.25


def test_a_zero_gradient_gives_no_step():
    assert torch.equal(orthogonalise(torch.zeros(3, 4)), torch.zeros(3, 4))


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9")
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_moves_as_torchs_muon_moves_its_matrix(memory_format):
    torch.manual_seed(0)
    conv, matrix = nn.Conv2d(4, 8, 3, bias=False).to(memory_format=memory_format), nn.Linear(36, 8, False)
    start = conv.weight.detach().flatten(1).clone()
    matrix.weight.data = start.clone()
    take_steps(conv, optimizer_for(conv, weight_decay=2.0))
    theirs = torch.optim.Muon(matrix.parameters(), 0.01, 2.0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    take_steps(matrix, theirs)
    # torch orthogonalises in bf16.
    assert (conv.weight.flatten(1) - matrix.weight).norm() < 0.02 * (matrix.weight - start).norm()


def test_all_but_the_weights_follow_adamw():
    def trained(name):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.PReLU(4))
        take_steps(network, optimizer_for(network, name, norm_weight_decay=0.5))
        return dict(network.named_parameters())

    ours, adamw = trained("muon"), trained("adamw")
    assert [name for name in ours if not torch.equal(ours[name], adamw[name])] == ["0.weight"]


def test_a_weight_without_a_gradient_stays():
    layer = nn.Linear(3, 3)
    before = layer.weight.clone()
    optimizer_for(layer, weight_decay=1.0).step()
    assert torch.equal(layer.weight, before)
