import os
import pickle
import uuid

import fsspec
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import tensor_engine as te
from tests.support import assert_same


@pytest.fixture
def path(tmp_path):
    """Ten records of six features and a label."""
    np.arange(70, dtype="f4").tofile(tmp_path / "records.bin")
    return tmp_path / "records.bin"


@given(array_shapes(min_dims=0), array_shapes(min_dims=0, min_side=0), st.sampled_from(["u1", "f4", ">i2"]), st.data())
def test_samples_are_those_of_the_file(tmp_path_factory, feature_shape, label_shape, dtype, data):
    count, random = data.draw(st.integers(0, 5)), np.random.default_rng(0)
    features, labels = (random.integers(0, 99, (count, *shape)).astype(dtype) for shape in (feature_shape, label_shape))
    path = tmp_path_factory.mktemp("records") / "file"
    path.write_bytes(b"".join(features[i, ...].tobytes() + labels[i, ...].tobytes() for i in range(count)))
    dataset = te.RecordDataset.from_file(path, feature_shape, label_shape, dtype)
    assert len(dataset) == len(list(dataset)) == count
    assert (dataset.features.shape, dataset.labels.shape) == (features.shape, labels.shape)
    for key in [*range(-count, count), data.draw(st.slices(count)), [count - 1, 0] * bool(count)]:
        assert_same(dataset[key][0], features[key, ...])
        assert_same(dataset[key][1], labels[key, ...])


def test_samples_are_read_only_views_of_the_file(path):
    dataset = te.RecordDataset.from_file(path, (2, 3), (), "float32")
    wholes = np.asarray(dataset.features), np.asarray(dataset.labels)
    for views in (dataset[3], dataset[np.int64(3)], dataset[2:5]):
        assert all(map(np.shares_memory, views, wholes)) and not any(view.flags.writeable for view in views)
    assert [(features[0, 0], label) for features, label in dataset.__getitems__([2, 0])] == [(14, 20), (0, 6)]
    with pytest.raises(IndexError, match="Sample 10 is outside the dataset, which has 10"):
        dataset[10]


def test_statistics(path):
    stats = te.RecordDataset.from_file(path, 6, 1, "float32", num_samples=4).stats
    assert (stats.file_size, stats.num_samples, stats.bytes_per_sample, stats.share_in_use) == (280, 4, 28, 0.4)


@pytest.mark.parametrize(
    ("shapes", "count", "error", "message"),
    [
        ((5, 1), None, te.FormatError, "has 280 bytes, which is 11 records of 24 bytes and 16 bytes more"),
        ((6, ()), 11, te.FormatError, "has 280 bytes, and 11 records of 28 bytes need 308"),
        ((2**62, 1), 2**40, te.FormatError, "has 280 bytes"),
        ((6, 1), -1, ValueError, "num_samples"),
        ((0, 0), None, ValueError, "no bytes"),
        ((-6, 1), None, ValueError, "feature_shape"),
        ((6, 1.5), None, TypeError, "label_shape"),
    ],
)
def test_bad_sizes(path, shapes, count, error, message):
    with pytest.raises(error, match=message):
        te.RecordDataset.from_file(path, *shapes, "float32", num_samples=count)


def test_it_pickles_by_path(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    os.truncate(path, 28 * 10**5)
    data = pickle.dumps(te.RecordDataset.from_file(path.name, 6, (), "float32"))
    monkeypatch.chdir("/")
    assert len(data) < 1000 and pickle.loads(data)[1][1] == 13
    os.truncate(path, 28)
    with pytest.raises(te.FormatError, match="has 28 bytes"):
        pickle.loads(data)


def test_features_and_labels_are_sources(path, engine):
    dataset = te.RecordDataset.from_file(path, (2, 3), (), "float32")
    assert te.gather(dataset.features, [[9, 1, 2], [0, 0, 1]], engine=engine).collect().tolist() == [68, 1]
    for batch in te.JointLoader([dataset.features], outputs=[dataset.labels], batch_size=4, engine=engine):
        assert_same(batch.inputs[0], dataset[batch.rows][0])
        assert_same(batch.outputs[0], dataset[batch.rows][1])


def test_from_arrays(tmp_path):
    features, labels = np.arange(12.0).reshape(4, 3), np.arange(4, dtype="i1")
    dataset = te.RecordDataset.from_arrays(features, zarr.create_array(tmp_path / "labels", data=labels))
    assert np.shares_memory(dataset[1:3][0], features) and dataset.stats.bytes_per_sample == 25
    for key in (2, slice(1, 3), [3, 0]):
        assert_same(pickle.loads(pickle.dumps(dataset))[key][1], labels[key, ...])
    with pytest.raises(ValueError, match=r"shape \(4, 3\) and labels has shape \(3,\)"):
        te.RecordDataset.from_arrays(features, labels[:3])


def test_urls(path):
    url = f"memory://{uuid.uuid4().hex}/records.bin"
    fsspec.filesystem("memory").pipe(url, path.read_bytes())
    features, label = te.RecordDataset.from_file(url, (2, 3), (), "float32")[1]
    assert (features.tolist(), label) == ([[7, 8, 9], [10, 11, 12]], 13)
