"""finalfusion embedding files."""

from tensor_engine.formats.finalfusion.embeddings import Embeddings
from tensor_engine.formats.finalfusion.reading import read
from tensor_engine.formats.finalfusion.writing import write
