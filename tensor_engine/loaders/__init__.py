"""Datasets of records, and loaders that draw minibatches for training."""

from tensor_engine.loaders.joint import JointLoader
from tensor_engine.loaders.record_dataset import RecordDataset
