"""A buffer that lets the student reuse the teacher's outputs."""

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import horizontal_flip, vertical_flip


class ReplayBuffer:
    """A ring buffer of the latest `capacity` crops and their target feature maps."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._added_count = 0
        self._buffers: list[Tensor] = []

    def add_batch(self, *tensors: Tensor) -> None:
        """Store `tensors`, each of shape (batch_size, n_channels, side, side), over the oldest."""
        if not self._buffers:
            self._buffers = [
                tensor.new_empty(self._capacity, *tensor.shape[1:]) for tensor in tensors
            ]
        indices = torch.arange(len(tensors[0]), device=tensors[0].device) + self._added_count
        for buffer, tensor in zip(self._buffers, tensors, strict=True):
            buffer[indices % self._capacity] = tensor
        self._added_count += len(indices)

    def sample_batch(self, batch_size: int) -> list[Tensor]:
        """Return `batch_size` random entries of each stored tensor, in one random orientation.

        Mucosa has no preferred orientation, and the student should not learn one.
        """
        stored_count = min(self._added_count, self._capacity)
        indices = torch.randint(stored_count, (batch_size,), device=self._buffers[0].device)
        tensors = [buffer[indices] for buffer in self._buffers]
        for flip in (vertical_flip, horizontal_flip):
            if torch.rand(()) < 0.5:
                tensors = [flip(tensor) for tensor in tensors]
        if torch.rand(()) >= 0.5:
            tensors = [tensor.mT for tensor in tensors]
        return [tensor.contiguous(memory_format=torch.channels_last) for tensor in tensors]
