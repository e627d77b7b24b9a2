"""The paper's compact CNN: four convolutions and one hidden dense layer."""

import torch
from torch import Tensor, nn

from gcu_zoo.activations.fused import is_eager
from gcu_zoo.models.building import BuiltInNetwork, dense_after_flatten, widen, xavier_init


class CompactCNN(BuiltInNetwork):
    def __init__(self, num_classes: int = 10, image_size: int = 32, width: float = 1.0) -> None:
        super().__init__()
        narrow, wide, hidden = (widen(channels, width) for channels in (32, 64, 512))
        side = ((image_size - 2) // 2 - 2) // 2
        self.image_size = image_size
        self.conv1, self.act1 = nn.Conv2d(3, narrow, 3, padding=1), nn.ReLU()
        self.conv2, self.act2 = nn.Conv2d(narrow, narrow, 3), nn.ReLU()
        self.pool1, self.drop1 = nn.MaxPool2d(2), ByteDropout(0.25)
        self.conv3, self.act3 = nn.Conv2d(narrow, wide, 3, padding=1), nn.ReLU()
        self.conv4, self.act4 = nn.Conv2d(wide, wide, 3), nn.ReLU()
        self.pool2, self.drop2 = nn.MaxPool2d(2), ByteDropout(0.25)
        self.dense = dense_after_flatten(wide, side, hidden, image_size, smallest=10)
        self.dense_act, self.drop3 = nn.ReLU(), ByteDropout(0.5)
        self.add_head([("act2", narrow), ("act4", wide)], hidden, num_classes)
        xavier_init(self)

    def forward_features(self, x: Tensor) -> Tensor:
        x = self.act1(self.conv1(x))
        x = self.drop1(self.pool1(self.act2(self.conv2(x))))
        x = self.act3(self.conv3(x))
        return self.drop2(self.pool2(self.act4(self.conv4(x))))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        # In Keras's order, channels last, which keeps the gradient channels-last too.
        x = x.permute(0, 2, 3, 1).flatten(1)
        x = self.drop3(self.dense_act(self.dense(x)))
        return x if pre_logits else self.head(x)


class ByteDropout(nn.Dropout):
    """Dropout that, on a CPU, draws a random byte per element where torch draws eight."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips a block only on this bare condition)
            if self.training and is_eager(input) and input.is_cpu and self.p < 1 and self.p * 256 % 1 == 0:
                return input * _dropout_mask(input, self.p)
        return nn.functional.dropout(input, self.p, self.training)


def _dropout_mask(x: Tensor, p: float) -> Tensor:
    mask, count = torch.empty_like(x), x.numel()
    words = torch.empty((count + 7) // 8, dtype=torch.int64, device="cpu").random_(-(2**63), None)
    mask.as_strided([count], [1]).copy_(words.view(torch.uint8)[:count]).ge_(p * 256).mul_(1 / (1 - p))
    return mask
