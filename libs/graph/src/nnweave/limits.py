"""How large a model may be."""

from nnweave.errors import LimitError
from nnweave.ir import Graph, Value
from nnweave.ir.dims import nominal_size
from nnweave.lazy import dataclass


@dataclass(frozen=True)
class Limits:
    """Bounds that are above real use, so that a small file cannot claim the whole machine."""

    tensor_bytes: int = 4 << 30
    memory_bytes: int = 16 << 30
    """The working memory of one run."""
    rank: int = 16
    nodes: int = 200_000
    depth: int = 32
    """Of subgraphs within subgraphs."""
    package_bytes: int = 8 << 30
    """Of a package once it is unpacked."""

    def check(self, limit: str, found: int, subject: object) -> None:
        """Raise `LimitError` if `found` is past the limit of that name."""
        if found > (allowed := getattr(self, limit)):
            raise LimitError(
                f"{subject} needs {limit} = {found:,}, but the limit is {allowed:,}; "
                f'if that is meant, raise it with limits={{"{limit}": ...}}'
            )

    def check_graph(self, graph: Graph, depth: int = 0) -> int:
        """Check all that is known before a run, and return the number of nodes."""
        self.check("depth", depth, "a subgraph")
        for value in graph.values():
            size = nominal_size(value.shape) * value.dtype.itemsize
            if value.rank > self.rank or size > self.tensor_bytes:
                subject = f"{value.producer}: {value}" if value.producer else value
                self.check("rank", value.rank, subject)
                if not _may_be_scores(value, graph):
                    self.check("tensor_bytes", size, subject)
        count = len(graph.nodes) + sum(
            self.check_graph(body, depth + 1) for node in graph.nodes for body in node.subgraphs
        )
        self.check("nodes", count, "the model")
        return count


def _may_be_scores(value: Value, graph: Graph) -> bool:
    """Attention's scores need not exist. Where they do, the run's own checks find them."""
    from nnweave.ops import Softmax

    softmaxes = (node.output for node in graph.nodes if isinstance(node.op, Softmax))
    is_inner = value.producer is not None and not value.is_output
    return is_inner and any(y.type.size == value.type.size for y in softmaxes)
