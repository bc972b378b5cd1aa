"""Names what a tree holds, for the message that refuses to replace it. AnnData's empty members do not count."""

from collections.abc import Iterable, Iterator

from tensor_engine.errors import FormatError
from tensor_engine.formats.groups import Tree

_SAMPLE = 2**10  # This many names at each end of an axis tell whether they are only its row numbers.
_OWN_ATTRIBUTES = "encoding-type", "encoding-version", "binsparse"


def _of_frame(tree: Tree, frame: str) -> Iterator[str]:
    """Yield a name such as "obs/age" for each column of the AnnData table `frame`, which is "obs" or "var".

    Before those comes "obs_names" or "var_names" for its index, unless both ends of that hold only row numbers.
    """
    index = tree.attributes(frame).get("_index", "_index")
    if f"{frame}/{index}" in tree and not _is_numbering(tree, f"{frame}/{index}"):
        yield f"{frame}_names"
    yield from (f"{frame}/{name}" for name in tree.children(frame) if name != index)


def _is_numbering(tree: Tree, name: str) -> bool:
    if not tree.is_array(name):  # Text that may be missing is stored as a group.
        name = f"{name}/values"
    length = tree.length(name)
    spans = range(length)[:_SAMPLE], range(length)[-_SAMPLE:]
    return all(tree.items(name, slice(span.start, span.stop)) == list(map(str, span)) for span in spans)


def contents(tree: Tree, names: Iterable[str]) -> Iterator[str]:
    """Yield names for what the top-level members `names` of a zarr or HDF5 file hold, such as "obs/age", for messages.

    Then yield the names of the root's attributes that none of our formats writes.
    """
    for name in names:
        try:
            is_array = tree.is_array(name)
        except FormatError:  # The member is a link that leads nowhere.
            yield name
            continue
        if is_array:
            yield from [name] * (tree.attributes(name).get("encoding-type") != "null")  # AnnData stores None as "null".
        elif name in ("obs", "var"):
            yield from _of_frame(tree, name)
        else:
            yield from (f"{name}/{each}" for each in tree.children(name))
    yield from (f"the attribute {name}" for name in tree.attributes("") if name not in _OWN_ATTRIBUTES)
