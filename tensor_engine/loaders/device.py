"""Delivers batches as torch tensors on a device."""

import warnings
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from tensor_engine.errors import import_extra
from tensor_engine.loaders.csr import Csr, pointers_of
from tensor_engine.loaders.epochs import Epochs
from tensor_engine.loaders.modalities import Modality, Rows
from tensor_engine.loaders.plan import Sampling
from tensor_engine.model import Array
from tensor_engine.runtime import DriverShare

# The device holds the upload, this epoch's shuffled copy, and the previous epoch's copy for as long as the caller still
# has a batch of it.
_COPIES = 3
_FREE_SHARE = 0.5  # The data may take this share of an accelerator's free memory. The rest is for the model.
_UPLOAD_BYTES = 2**24


@cache
def _silence_beta_warning() -> None:
    """Trigger and hide torch's warning that sparse CSR tensors are in beta, which it gives once in a process.

    No argument stops the warning. The warning filters belong to all threads, so they are changed for one tiny tensor
    and not for every batch.
    """
    import torch

    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, 1).to_sparse_csr()


class Device:
    """Delivers the minibatches of `epochs` as torch tensors on a device. Data that fits there is uploaded only once.

    With `keeps_sparse`, sparse arrays give sparse CSR tensors. Otherwise they give dense ones.
    """

    def __init__(self, device: Any, epochs: Epochs, keeps_sparse: bool) -> None:
        torch = import_extra("torch", "torch")
        self._device, self._epochs, self._keeps_sparse = torch.device(device), epochs, keeps_sparse
        for each in epochs.modalities:
            if not isinstance(getattr(torch, each.dtype.name, None), torch.dtype):
                raise TypeError(f"{each.name} is {each.dtype}, for which torch has no type. Convert it first.")
        torch.empty(0, device=self._device)  # An absent device should fail here, and not in the first epoch.
        self._fits: bool | None = None
        self._uploaded: list[Any] | None = None

    def _is_sparse(self, modality: Modality) -> bool:
        return self._keeps_sparse and modality.fill is not None

    def _send(self, array: Array) -> Any:
        """Copy an array to the device.

        Unless it is complex, it is sent as signed integers of the same size, because torch cannot take or cannot index
        some types. `_typed` restores the type.
        """
        import torch

        return torch.from_numpy(array if array.dtype.kind == "c" else array.view(f"i{array.itemsize}")).to(self._device)

    def _typed(self, modality: Modality, tensor: Any) -> Any:
        import torch

        return tensor.view(getattr(torch, modality.dtype.name))

    def _sparse(self, modality: Modality, pointers: Any, columns: Any, values: Any) -> Any:
        import torch

        shape, values = (len(pointers) - 1, modality.width), self._typed(modality, values)
        _silence_beta_warning()
        return torch.sparse_csr_tensor(pointers, columns, values, shape, check_invariants=False)

    def _send_rows(self, modality: Modality, rows: Rows) -> Any:
        """Copy some rows of one of the loader's arrays to the device, and return them as a dense torch tensor.

        For rows that stay sparse, return the CSR pointers on the host, and the columns and values on the device. Values
        that are not complex are viewed as integers, until `_typed` restores their type.
        """
        if not isinstance(rows, Csr):
            return self._send(rows)
        if self._keeps_sparse:
            return rows.pointers, self._send(rows.columns.astype(np.int64)), self._send(rows.values)
        assert modality.fill is not None
        return self._send(rows.to_dense(modality.shape[1:], modality.fill))

    def _batch(self, modality: Modality, sent: Any, start: int, stop: int) -> Any:
        """Return a view of the rows from `start` to `stop` of `sent`, which is one array's data on the device."""
        if not self._is_sparse(modality):
            return self._typed(modality, sent[start:stop])
        pointers, columns, values = sent[0][start : stop + 1], sent[1], sent[2]
        span = slice(int(pointers[0]), int(pointers[-1]))
        return self._sparse(modality, self._send(pointers - pointers[0]), columns[span], values[span])

    def _nbytes(self) -> int:
        """Return the size of one copy of the data on the device, with the positions that shuffling it takes."""
        return sum(
            each.entries * (each.dtype.itemsize + 16) + 16 * each.shape[0]
            if self._is_sparse(each)
            else each.shape[0] * each.width * each.dtype.itemsize
            for each in self._epochs.modalities
        ) + 8 * max(self._epochs.sampling.count, self._epochs.sampling.draws)

    def _room(self) -> float:
        import torch

        if self._device.type == "cuda":
            return _FREE_SHARE * torch.cuda.mem_get_info(self._device)[0]
        return DriverShare.DEVICE.of(self._epochs.engine.memory)

    def _upload(self) -> list[Any]:
        import torch

        modalities, count, engine = self._epochs.modalities, self._epochs.sampling.count, self._epochs.engine
        size = max(1, min(_UPLOAD_BYTES, DriverShare.SMALL_BLOCK.of(engine.memory)) * count // self._nbytes())
        uploads: list[Sequence[Any]] = []
        for _, matrices in Epochs(modalities, Sampling(count, size, "sequential", 0, False, 0, 1), engine).batches(0):
            uploads.append(list(map(self._send_rows, modalities, matrices)))
        uploaded: list[Any] = []
        for modality, sent in zip(modalities, zip(*uploads, strict=True), strict=True):
            if self._is_sparse(modality):
                pointers, columns, values = zip(*sent, strict=True)
                lengths = np.concatenate(list(map(np.diff, pointers)))
                uploaded.append((pointers_of(lengths), torch.cat(columns), torch.cat(values)))
            else:
                uploaded.append(torch.cat(sent))
        return uploaded

    def _shuffled(self, modality: Modality, sent: Any, rows: Array, rows_there: Any) -> Any:
        import torch

        if not self._is_sparse(modality):
            return sent.index_select(0, rows_there)
        starts = sent[0][rows]
        lengths = sent[0][rows + 1] - starts
        pointers = pointers_of(lengths)
        total = int(pointers[-1])
        entries = self._send(starts - pointers[:-1]).repeat_interleave(self._send(lengths), output_size=total)
        entries += torch.arange(total, device=self._device)
        return pointers, sent[1].index_select(0, entries), sent[2].index_select(0, entries)

    def batches(self, epoch: int) -> Iterator[tuple[Any, list[Any]]]:
        """Yield, for each minibatch of an epoch, its row numbers and a list with those rows of each array, on the
        device.

        The order is the same whether or not the data fits on the device, because training processes may differ in that.
        """
        modalities, sampling = self._epochs.modalities, self._epochs.sampling
        if self._fits is None:
            self._fits = _COPIES * self._nbytes() <= self._room()
        if not (self._fits and sampling.draws):
            for rows, matrices in self._epochs.batches(epoch):
                sent = map(self._send_rows, modalities, matrices)
                yield (
                    self._send(rows),
                    [self._batch(*pair, 0, len(rows)) for pair in zip(modalities, sent, strict=True)],
                )
            return
        if self._uploaded is None:
            self._uploaded = self._upload()
        rows = self._epochs.rows(epoch)
        there = self._send(rows)
        copies = [
            (each, self._shuffled(each, sent, rows, there))
            for each, sent in zip(modalities, self._uploaded, strict=True)
        ]
        for start in range(0, len(rows), sampling.batch_size):
            stop = start + sampling.batch_size
            yield there[start:stop], [self._batch(*pair, start, stop) for pair in copies]
