import pytest
import torch

from gcu_zoo.models.compact_cnn import ByteDropout, CompactCNN


@pytest.mark.parametrize("p", [0, 0.25, 0.5, 0.001, 1])
def test_it_drops_the_stated_share_at_every_byte_of_a_word(p):
    torch.manual_seed(0)
    x = torch.ones(200_001, 8, requires_grad=True)
    y = ByteDropout(p)(x)
    five_sigma = 5 * (p * (1 - p) / len(x)) ** 0.5
    assert (y == 0).double().mean(0).tolist() == pytest.approx([p] * 8, abs=five_sigma)
    assert torch.allclose(y[y != 0] * (1 - p), torch.tensor(1.0))
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_it_follows_the_seed_and_keeps_type_and_layout():
    x = torch.ones(3, 5, 7, 7, dtype=torch.bfloat16).to(memory_format=torch.channels_last)
    dropout = ByteDropout(0.5)
    torch.manual_seed(0)
    first, second = dropout(x), dropout(x)
    torch.manual_seed(0)
    assert torch.equal(dropout(x), first) and not torch.equal(first, second)
    assert (first.dtype, first.stride()) == (x.dtype, x.stride())
    assert torch.equal(dropout.eval()(x), x)


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    "convert",
    [torch.jit.script, torch.fx.symbolic_trace, lambda m: torch.compile(m, fullgraph=True, backend="eager")],
)
def test_the_network_still_converts_in_train_mode(convert):
    network, images = convert(CompactCNN(width=0.25)), torch.rand(2, 3, 32, 32)
    assert not torch.equal(network(images), network(images))
