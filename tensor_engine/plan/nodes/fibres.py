"""The node of all operations along fibres."""

from collections.abc import Sequence

from tensor_engine.model import FibreKernel, KeySpace
from tensor_engine.plan.nodes.base import Node


class AlongFibres(Node):
    """An operation, such as a running sum or a quantile, that `kernel` applies to each fibre of the first input.

    A fibre is the cells that differ only on the last axes, and there is at least one other axis. A second input gives
    each fibre a fill value of its own. It has the first few axes of the first input, and one cell on all others.
    """

    def __init__(self, nodes: Sequence[Node], kernel: FibreKernel) -> None:
        #: The shape of the axes that tell fibres apart.
        self.outer = nodes[0].shape[: nodes[0].ndim - len(kernel.shape)]
        space = KeySpace((*self.outer, *kernel.result_shape))
        super().__init__(nodes, (kernel,), space, kernel.result_fill, nodes[0].max_entries * kernel.growth)
        self.kernel, self.order = kernel, self.row_major
