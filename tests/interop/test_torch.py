"""With torch, on the CPU and on a CUDA device if there is one."""

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse as sp
import torch

import tensor_engine as te
from tensor_engine.loaders.device import Device
from tests.support import assert_same

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@pytest.mark.filterwarnings("error:The given NumPy array is not writable")
@pytest.mark.parametrize(("workers", "start"), [(0, None), (2, "fork"), (2, "spawn")])
def test_a_record_file_in_a_data_loader(tmp_path, workers, start):
    records = np.arange(700, dtype="f4").reshape(100, 7)
    records.tofile(tmp_path / "records")
    dataset = te.RecordDataset.from_file(tmp_path / "records", (2, 3), (), "float32")
    loader = torch.utils.data.DataLoader(dataset, 16, shuffle=True, num_workers=workers, multiprocessing_context=start)
    features, labels = (torch.cat(each).numpy() for each in zip(*loader, strict=True))
    order = labels.argsort()
    assert_same(features[order], records[:, :6].reshape(100, 2, 3))
    assert_same(labels[order], records[:, 6])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("sparse_format", ["dense", "csr"])
@pytest.mark.parametrize("order", ["sequential", "shuffle", "bootstrap"])
def test_batches_on_a_device_equal_those_on_the_host(monkeypatch, engine, order, sparse_format, fits, device):
    monkeypatch.setattr(Device, "_room", lambda self: 2**30 * fits)
    counts = sp.random_array((2500, 300), density=0.1, dtype="f4", rng=0)
    options = {"batch_size": 64, "order": order, "seed": 0, "rank": 1, "world_size": 3, "engine": engine}
    options |= {"outputs": [np.arange(2500), None], "sparse_format": sparse_format}
    inputs = [te.asarray(counts), counts]
    host, there = te.JointLoader(inputs, **options), te.JointLoader(inputs, device=device, **options)
    for _ in range(2):
        for expected, batch in zip(host, list(there), strict=True):
            assert_same(batch.rows.cpu().numpy(), expected.rows)
            assert torch.equal(batch.outputs[0], batch.rows) and batch.outputs[1] is None
            for tensor, array in zip(batch.inputs, expected.inputs, strict=True):
                assert tensor.device.type == device and tensor.is_sparse_csr == (sparse_format == "csr")
                assert_same(tensor.to_dense().cpu().numpy(), array.toarray() if tensor.is_sparse_csr else array)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sparse_format", ["dense", "csr"])
def test_data_that_fits_is_uploaded_once_and_batches_are_views(sparse_format, device):
    matrix = sp.csr_array(np.arange(1.0, 301).reshape(100, 3))
    loader = te.JointLoader([matrix], batch_size=10, sparse_format=sparse_format, device=device)

    def epoch():
        return [b.inputs[0].values() if sparse_format == "csr" else b.inputs[0] for b in loader]

    first = epoch()
    assert len({tensor.untyped_storage().data_ptr() for tensor in first}) == 1
    matrix.data[:] = 0
    first[0].zero_()
    assert sum(tensor.sum().item() for tensor in epoch()) == 300 * 301 / 2
    assert first[1].min() > 0


def test_data_that_does_not_fit_is_sent_a_batch_at_a_time(engine):
    loader = te.JointLoader([np.ones((4000, 1000), "f4")], batch_size=100, device="cpu", engine=engine)
    assert {batch.inputs[0].untyped_storage().nbytes() for batch in loader} == {400_000}


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLefdFD", ">f4", ml_dtypes.bfloat16])
def test_types(dtype):
    array = np.arange(6).reshape(3, 2).astype(dtype)
    (batch,) = te.JointLoader([array], batch_size=3, order="sequential", device="cpu")
    assert batch.inputs[0].dtype == getattr(torch, array.dtype.name) and batch.inputs[0].tolist() == array.tolist()


def test_a_type_that_torch_lacks_and_no_rows():
    with pytest.raises(TypeError, match="torch has no type"):
        te.JointLoader([np.array(["a"])], batch_size=1, device="cpu")
    assert list(te.JointLoader([np.ones((0, 2))], batch_size=1, device="cpu")) == []
