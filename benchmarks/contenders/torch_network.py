"""The models in PyTorch, for pfl and the PyTorch loop."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch.nn import functional

from benchmarks.contenders.base import Weights

# For each number of axes, the order that turns Flax's layout into PyTorch's.
_AXES = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}


def to_tensors(weights: Weights, device: str = "cpu") -> list[torch.Tensor]:
    """Copies, with convolutions' kernels in `channels_last`, which is the faster order on a CPU."""
    return [
        torch.tensor(array, device=device)
        .permute(_AXES[array.ndim])
        .clone(memory_format=torch.channels_last if array.ndim == 4 else torch.contiguous_format)
        for array in weights
    ]


def to_weights(tensors: Iterable[torch.Tensor]) -> Weights:
    return [t.detach().cpu().numpy().transpose(np.argsort(_AXES[t.ndim])).copy() for t in tensors]


def loss(params: Sequence[torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """A batch's mean loss. Images come with their channels last, so neither `permute` copies."""
    dense = 0
    if x.ndim == 4:
        x = x.permute(0, 3, 1, 2)
        while params[dense].ndim == 4:
            x = functional.conv2d(x, params[dense], params[dense + 1], padding=params[dense].shape[-1] // 2)
            x = functional.max_pool2d(x, 2).relu_()
            dense += 2
        x = x.permute(0, 2, 3, 1).flatten(1)
    for layer in range(dense, len(params) - 2, 2):
        x = functional.linear(x, params[layer], params[layer + 1]).relu_()
    return functional.cross_entropy(functional.linear(x, params[-2], params[-1]), y)
