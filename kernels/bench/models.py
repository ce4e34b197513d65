"""Two small models in plain PyTorch. Each takes a batch with its targets and returns the loss."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Gate = Callable[[Tensor, Tensor], Tensor]


def silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def rotate(x: Tensor) -> Tensor:
    """Rotary positions: turn each pair of features by an angle that grows along the sequence."""
    length, half = x.shape[-2], x.shape[-1] // 2
    frequency = 10000 ** (-torch.arange(half, device=x.device) / half)
    angle = torch.arange(length, device=x.device)[:, None] * frequency
    cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, gate: Gate) -> None:
        super().__init__()
        self.heads, self.gate = heads, gate
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.to_qkv = nn.Linear(width, 3 * width, bias=False)
        self.from_heads = nn.Linear(width, width, bias=False)
        self.to_gate = nn.Linear(width, hidden, bias=False)
        self.to_up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.to_qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.from_heads(attended.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(self.gate(self.to_gate(h), self.to_up(h)))


class Llama(nn.Module):
    """A decoder in Llama's style. It calls rms_norm, `gate` and cross_entropy by name."""

    def __init__(
        self,
        vocabulary: int = 32000,
        width: int = 2048,
        layers: int = 2,
        heads: int = 16,
        hidden: int = 5632,
        gate: Gate = silu_gate,
    ) -> None:
        super().__init__()
        if width % (2 * heads):
            raise ValueError(f"width {width} must give each of {heads} heads an even size")
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Layer(width, heads, hidden, gate) for _ in range(layers))
        self.norm = nn.RMSNorm(width, 1e-5)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def logits(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(tokens).flatten(0, 1), targets.flatten())


class BatchNorm(nn.BatchNorm2d):
    """On MPS, some releases get the gradient wrong in channels_last (pytorch#175189)."""

    def forward(self, input: Tensor) -> Tensor:
        if not (input.is_mps and self.training):
            return super().forward(input)
        super().forward(input.detach())  # For the running statistics.
        variance, mean = torch.var_mean(input, (0, 2, 3), correction=0, keepdim=True)
        scale = self.weight[:, None, None] * (variance + self.eps).rsqrt()
        return (input - mean) * scale + self.bias[:, None, None]


def convolution(
    inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1
) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(layer, BatchNorm(outputs))


class Bottleneck(nn.Module):
    """Widen, filter each channel at half the resolution, reweigh the channels, and narrow."""

    def __init__(self, inputs: int, outputs: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        wide = 4 * inputs
        self.activation = activation
        self.widen = convolution(inputs, wide)
        self.depthwise = convolution(wide, wide, size=3, stride=2, groups=wide)
        self.squeeze, self.excite = nn.Linear(wide, inputs), nn.Linear(inputs, wide)
        self.narrow = convolution(wide, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.activation(self.depthwise(self.activation(self.widen(x))))
        weights = F.hardsigmoid(self.excite(F.relu(self.squeeze(x.mean((2, 3))))))
        return self.narrow(x * weights[:, :, None, None])


class MobileNet(nn.Module):
    """MobileNetV3's blocks, with relu, hardswish and hardsigmoid, in channels_last.

    The head is not MobileNet's: it adds layer_norm, gelu and log_softmax.
    """

    def __init__(
        self, classes: int = 1000, widths: Sequence[int] = (16, 40, 112, 160), hidden: int = 1280
    ) -> None:
        super().__init__()
        self.stem = convolution(3, widths[0], size=3, stride=2)
        self.blocks = nn.Sequential()
        for i in range(1, len(widths)):
            activation = F.relu if i == 1 else F.hardswish
            self.blocks.append(Bottleneck(widths[i - 1], widths[i], activation))
        self.norm = nn.LayerNorm(widths[-1])
        self.hidden, self.head = nn.Linear(widths[-1], hidden), nn.Linear(hidden, classes)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def logits(self, images: Tensor) -> Tensor:
        features = self.blocks(F.hardswish(self.stem(images))).mean((2, 3))
        return self.head(F.gelu(self.hidden(self.norm(features))))

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        return F.nll_loss(F.log_softmax(self.logits(images), -1), targets)
