"""TensorFlow checkpoints: an index file, and data shards of raw bytes."""

from tensor_engine.formats.checkpoint.reading import Checkpoint
from tensor_engine.formats.checkpoint.writing import write
