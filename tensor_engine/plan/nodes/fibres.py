"""The node of all operations along fibres."""

from tensor_engine.model import FibreKernel, KeySpace
from tensor_engine.plan.nodes.base import Node, Unary


class AlongFibres(Unary):
    """What a kernel makes of each fibre on the last axes. The input has at least one other axis."""

    def __init__(self, node: Node, kernel: FibreKernel) -> None:
        #: The shape of the axes that tell fibres apart.
        self.outer = node.shape[: node.ndim - len(kernel.shape)]
        space = KeySpace((*self.outer, *kernel.result_shape))
        super().__init__([node], (kernel,), space, kernel.result_fill, node.max_entries * kernel.growth)
        self.kernel, self.order = kernel, self.row_major
