"""The classes of the models in models.pt, and the script that gcu-zoo's second release ran to store them."""

import torch
import torch.nn.functional as F
from torch import nn


class Mixed(nn.Module):
    """A shared module, a function that works in place and partly stays, and calls that only labels add."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(2, 2) for _ in range(4))
        self.act = nn.PReLU()

    def forward(self, x, labels=None):
        x = self.act(self.b(self.act(self.a(x))))
        x = F.relu(self.c(x), inplace=True)
        x += 1
        x = F.relu(self.d(x))
        return x if labels is None else self.act(x - labels) + F.relu(labels - x)


class Loop(nn.Module):
    """Each turn got matched constants of its own."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.act = nn.Linear(2, 2), nn.Linear(2, 2), nn.ReLU()

    def forward(self, x, labels=None):
        for _ in range(2):
            x = F.silu(self.b(self.act(self.a(x))))
        return x


OPTIONS = {Mixed: {"sites": [0, 1, 2], "match": True}, Loop: {"match": True}}

if __name__ == "__main__":
    import pickled_networks

    from gcu_zoo import replace_activations

    torch.manual_seed(0)
    x, samples = torch.randn(3, 2), {}
    for network, options in pickled_networks.OPTIONS.items():
        replace_activations(model := network(), "gcu", example_inputs=x, **options)
        for constants in model.buffers():
            constants += 0.1 * torch.randn_like(constants)
        y = torch.stack([model(x), model(x, 2 * x)])
        gradient = torch.autograd.grad(y.sum(), model.a.weight)[0]
        samples[network.__name__] = {"model": model, "x": x, "y": y.detach(), "gradient": gradient}
    torch.save(samples, "models.pt")
