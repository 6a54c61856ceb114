"""Small networks that train from random weights.

They pool before ReLU. The two commute, so the result is the textbook's, from a quarter of the work.
"""

from collections import OrderedDict

from torch import nn


class LeNet(nn.Sequential):
    """LeNet-5 (LeCun et al., 1998). `sigmoid` brings back sigmoids and average pooling."""

    def __init__(
        self,
        in_channels: int,
        image_size: int,
        num_classes: int,
        widths: tuple[int, int],
        padding: int = 0,
        conv_activation: bool = True,
        sigmoid: bool = False,
    ) -> None:
        activation = nn.Sigmoid if sigmoid else nn.ReLU

        def block(inputs: int, outputs: int, padding: int) -> nn.Sequential:
            after: list[nn.Module] = [nn.Sigmoid(), nn.AvgPool2d(2)] if sigmoid else [nn.MaxPool2d(2), nn.ReLU()]
            kept = [layer for layer in after if conv_activation or not isinstance(layer, activation)]
            return nn.Sequential(nn.Conv2d(inputs, outputs, 5, padding=padding), *kept)

        side = ((image_size + 2 * padding - 4) // 2 - 4) // 2
        layers = OrderedDict[str, nn.Module](
            conv1=block(in_channels, widths[0], padding),
            conv2=block(widths[0], widths[1], 0),
            flatten=nn.Flatten(),
            fc1=nn.Sequential(nn.Linear(widths[1] * side**2, 120), activation()),
            fc2=nn.Sequential(nn.Linear(120, 84), activation()),
            out=nn.Linear(84, num_classes),
        )
        super().__init__(layers)
        if sigmoid:
            for layer in self.modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    nn.init.xavier_uniform_(layer.weight)


class SimpleCNN(nn.Sequential):
    def __init__(self, in_channels: int, image_size: int, num_classes: int) -> None:
        layers = OrderedDict[str, nn.Module](
            conv1=nn.Sequential(nn.Conv2d(in_channels, 64, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
            conv2=nn.Sequential(nn.Conv2d(64, 128, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
            flatten=nn.Flatten(),
            fc1=nn.Sequential(nn.Linear(128 * (image_size // 4) ** 2, 512), nn.ReLU()),
            out=nn.Linear(512, num_classes),
        )
        super().__init__(layers)
