"""Record datasets and minibatches."""

from tensor_engine.loaders.joint import JointLoader
from tensor_engine.loaders.records import RecordDataset
