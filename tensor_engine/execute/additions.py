"""Making sure that a resumed program adds to a dense array in a file only once.

Each scatter that adds to its target records checksums of its cells before it writes. The same call in a later attempt
compares them with what it finds, and so learns whether its values are in the target already.
"""

from collections import Counter
from typing import NamedTuple

from tensor_engine.errors import ConflictError
from tensor_engine.runtime import Journal

_CALLS = "additions"


class Addition(NamedTuple):
    """Checksums of the cells to which one call of `scatter` adds: of their old values, the added values and the sums.

    A resumed program uses them to tell whether the values have been added already.
    """

    before: int
    added: int
    after: int

    @classmethod
    def counted(cls, counts: Counter[str]) -> "Addition":
        return cls(*(counts[name] for name in cls._fields))


def is_still_to_add(journal: Journal, place: str, addition: Addition) -> bool:
    """Return whether a resumed program must still add its values to the array named `place`, and record it if so.

    The checksums in `addition` are compared with those that earlier attempts recorded. The result is False if one of
    them has added the same values. `ConflictError` is raised if the array may hold only some of them.
    """
    with journal.output(place) as work:
        number, calls = journal.count(f"add to {place}") - 1, work.records.load(_CALLS, [])
        if number < len(calls):
            earlier = calls[number]
            is_same = addition.added == earlier.added
            if is_same and addition.before == earlier.after:
                return False
            if addition.before != earlier.before:
                # Later calls may have added to the same cells. The last one checks the state of the target.
                if is_same and number < len(calls) - 1 and not work.is_repeated:
                    return False
                raise ConflictError(
                    f"An earlier attempt of this program added to {place}, and was cut off while it wrote or had other "
                    "values. Adding again could count some values twice. Put the array back as it was before the first "
                    "attempt, and run the program with another scratch= folder."
                )
        work.records.save(_CALLS, [*calls[:number], addition, *calls[number + 1 :]])
        work.finish([_CALLS])
        return True
