"""A few numbers that stand for a tensor, so that ranks can compare theirs cheaply."""

import zlib

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from lineal import collectives

BINS = 32
"""Of a sketch. The norm of 32 random sums is within a third of the tensor's."""


def noise(count: int, name: str, device: torch.device) -> Tensor:
    """Uncorrelated numbers of variance 1, which every device gives and no generator notices."""
    start = zlib.crc32(name.encode()) % 2**20
    places = torch.arange(start, start + count, dtype=torch.float64, device=device)
    return places.square_().sin_().mul_(2**0.5)


def sketch(x: Tensor) -> Tensor:
    """A linear map to a few numbers, which keeps the distances between tensors."""
    values = torch.view_as_real(x) if x.is_complex() else x
    values = values.detach().flatten().double().nan_to_num(0, 0, 0)
    values = values.mul_(noise(len(values), "sketch", x.device))
    return F.pad(values, (0, -len(values) % BINS)).view(-1, BINS).sum(0)


def gathered(row: Tensor, group: ProcessGroup, device: torch.device) -> Tensor:
    return collectives.wait(collectives.all_gather(row[None].to(device), 0, group))
