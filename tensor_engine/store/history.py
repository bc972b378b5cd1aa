"""What a tensor remembers of how its values were made, and what a store keeps of that when it is saved."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from tensor_engine.store.manifest import Manifest


class VersionId(NamedTuple):
    """Names one version of one store, wherever that store lies."""

    store_id: str
    version: int
    token: str

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        return cls(manifest.store_id, manifest.version, manifest.token)


class History(NamedTuple):
    """Where a tensor's entries come from, and how values for the same cell were combined."""

    #: This is the rule that combined several values for one cell. It is None if the values were read or computed.
    duplicates: str | None = None
    #: The entries come from these stored versions.
    sources: frozenset[VersionId] = frozenset()
    #: The values are those that the caller gave. A store does not keep this, but only the rule for duplicates.
    is_built: bool = False

    @classmethod
    def of_result(cls, inputs: Sequence["History"], keeps_values: bool) -> Self:
        """Return the history of an operation's result, which comes from all the stored versions that its `inputs` do.

        The rule for duplicates and `is_built` carry over only if all inputs agree on them and `keeps_values` is true,
        which says that the operation only selects or moves entries.
        """
        rules = {each.duplicates for each in inputs}
        sources = frozenset[VersionId]().union(*(each.sources for each in inputs))
        is_built = keeps_values and all(each.is_built for each in inputs)
        return cls(rules.pop() if keeps_values and len(rules) == 1 else None, sources, is_built)


class Remembered(NamedTuple):
    """What a stored version passes on to the next: the rule that combined values for one cell, and past commits' ids.

    The ids let an update that is repeated be recognised and skipped.
    """

    duplicates: str | None
    commit_ids: Sequence[Any] = ()
    older_commit_ids: dict[str, Any] | None = None

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        return cls(manifest.duplicates, manifest.commit_ids, manifest.older_commit_ids)
