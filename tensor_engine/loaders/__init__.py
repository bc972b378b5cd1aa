"""Record datasets and minibatches."""

from tensor_engine.loaders.joint import JointLoader
from tensor_engine.loaders.record_dataset import RecordDataset
