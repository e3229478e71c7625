"""A table in the host's memory that the device reads in place."""

import torch
from torch import Tensor

from engine import EngineError

CHUNK_BYTES = 2**30


class HostTable:
    """Some rows of a table, in chunks of `chunk_rows`. For a GPU they are pinned, and so have the same address there.

    PyTorch rounds a pinned allocation up to a power of two, so one block could take twice the table's size.
    """

    def __init__(
        self, rows: range, columns: int, dtype: torch.dtype, device: torch.device, chunk_bytes: int = CHUNK_BYTES
    ) -> None:
        self.rows = rows
        self.chunk_rows = max(chunk_bytes // (columns * dtype.itemsize), 1)
        sizes = [min(self.chunk_rows, len(rows) - first) for first in range(0, len(rows), self.chunk_rows)]
        host = device if device.type == "meta" else torch.device("cpu")
        try:
            self.chunks = [
                torch.empty(size, columns, dtype=dtype, device=host, pin_memory=device.type == "cuda") for size in sizes
            ]
        except RuntimeError as error:
            gigabytes = len(rows) * columns * dtype.itemsize / 1e9
            raise EngineError(
                f"The host could not pin {gigabytes:.1f} GB for the n-gram table ({error}). Free or add memory."
            ) from None
        bounds = [rows.start, len(rows), self.chunk_rows]
        self.directory = torch.tensor([*bounds, *(chunk.data_ptr() for chunk in self.chunks)], device=device)
        """On the device, in int64: the first row, the number of rows, `chunk_rows`, and then each chunk's address."""

    def write(self, row: int, values: Tensor) -> None:
        """Copies `values` to the rows from this one on."""
        while len(values):
            chunk, first = divmod(row - self.rows.start, self.chunk_rows)
            target = self.chunks[chunk][first : first + len(values)]
            target.copy_(values[: len(target)])
            row, values = row + len(target), values[len(target) :]

    def read(self, rows: Tensor) -> Tensor:
        """These rows in fp32, on the host. One that it does not hold is zeros."""
        own = rows.cpu() - self.rows.start
        found = torch.zeros(*own.shape, self.chunks[0].shape[1])
        for index, chunk in enumerate(self.chunks):
            inside = own - index * self.chunk_rows
            held = (inside >= 0) & (inside < len(chunk))
            found[held] = chunk.index_select(0, inside[held]).float()
        return found
