"""The three kinds of action, and the stage that ends a plan."""


class Action:
    """A description of what one operator of a physical plan does, which the executor knows how to run.

    Unless it is a `Stage`, it works on blocks only as the next operator asks for them.
    """

    #: Whether the result is worth keeping when it is needed twice.
    computes = False
    #: The word that `explain` uses for the items of the result.
    unit = "entries"
    #: Whether it takes so many steps in Python for each batch that threads with short batches would wait for the GIL.
    needs_long_batches = False


class Blockwise(Action):
    """An action that handles each block of its first input separately. Any other inputs are looked up."""

    #: Whether each output entry has the key of the input entry that it came from.
    keeps_keys = True
    #: The most output entries for one input entry.
    growth = 1


class Stage(Action):
    """An action that works through all of its input before its result can be read."""

    sorts = 0


class Deliver(Stage):
    """The last stage of a plan, which hands its input to the caller's code to be read, and does no work itself."""
