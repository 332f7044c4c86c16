"""Read rectangles of a checkpoint's tensors onto a device. Each loading thread has its own reader."""

import numpy as np
import torch

from fusee.errors import CheckpointError
from fusee.models.checkpoint import Checkpoint
from fusee.program.job import STORED_DTYPES
from fusee.program.recipes import as_matrix

DTYPES = {**STORED_DTYPES, "I32": torch.int32}
BUFFER_BYTES = 2**24


class TensorReader:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint, self.device, self._buffer = checkpoint, device, torch.empty(0, dtype=torch.uint8)

    def read(self, name: str, rows: slice = slice(None), columns: slice = slice(None)) -> torch.Tensor:
        """A new tensor on the device."""
        return self.stage(name, rows, columns).to(self.device, non_blocking=True, copy=True)

    def stage(self, name: str, rows: slice, columns: slice) -> torch.Tensor:
        """[rows, columns] in host memory, which the next call uses again."""
        (shape, spelling, _), (file, offset) = self.checkpoint.headers[name], self.checkpoint.locations[name]
        dtype, (height, width) = DTYPES[spelling], as_matrix(shape)
        (top, bottom, _), (left, right, _) = rows.indices(height), columns.indices(width)
        offset, size = offset + top * width * dtype.itemsize, (bottom - top) * (right - left) * dtype.itemsize
        self.finish()
        if size > len(self._buffer):
            self._buffer = torch.empty(
                max(size, BUFFER_BYTES), dtype=torch.uint8, pin_memory=self.device.type == "cuda"
            )
        staged = self._buffer[:size].numpy()
        try:
            with file.open("rb") as opened:
                if right - left < width:  # only the pages that hold these columns are read
                    mapped = np.memmap(opened, np.uint8, "r", offset, (bottom - top, width, dtype.itemsize))
                    staged.reshape(bottom - top, right - left, -1)[:] = mapped[:, left:right]
                elif opened.seek(offset) and opened.readinto(staged.data) < size:
                    raise ValueError
        except OSError as error:
            raise CheckpointError(f"Cannot read the weights file {file}: {error.strerror}.") from error
        except ValueError:
            raise CheckpointError(f"The weights file {file} was cut short while it was read.") from None
        return self._buffer[:size].view(dtype).view(bottom - top, right - left)

    def finish(self) -> None:
        """Wait until the device has taken what was read."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
