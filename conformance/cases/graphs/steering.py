"""Chooses the graphs of a run: for each, its dtype, shapes and layout, and the pair of ops that it is built around."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from conformance.cases.graphs.subjects import Draw
from conformance.cases.record import Op
from conformance.cases.values import generator, seed_of

_DTYPE_SHARES = {"fp32": 0.36, "fp16": 0.32, "bf16": 0.12, "tf32": 0.06, "int32": 0.06, "int64": 0.05, "bool": 0.03}
_TRIES = 50


@dataclass
class Seen:
    """What earlier graphs have covered. Ops go by their names in a saved program."""

    pairs: set[tuple[str, str]] = field(default_factory=set)
    _ops_by_kernel: dict[str, list[set[str]]] = field(default_factory=lambda: defaultdict(list))

    def add(self, pairs: Iterable[tuple[str, str]], kernels: Iterable[str]) -> None:
        """Note one graph: the pairs in which one op reads another, and its kernels as the inspector names them."""
        own = set(pairs)
        self.pairs |= own
        for kernel in set(map(kernel_family, kernels)):
            self._ops_by_kernel[kernel].append(set(itertools.chain(*own)))

    def novelty(self) -> Counter[str]:
        """Count, for each op, the kernels that only one graph has had so far, among the graphs with that op.

        Where kernels are still being seen for the first time, there are likely to be more that nobody has seen.
        """
        return Counter(kind for graphs in self._ops_by_kernel.values() if len(graphs) == 1 for kind in graphs[0])


def kernel_family(name: str) -> str:
    """Return a kernel's name without the hash and the layer's number, which differ from graph to graph."""
    return re.sub(r"_0x[0-9a-f]+|_myl\d+_\d+$", "", name)


def is_single_op(record: Op) -> bool:
    return not (record.deep or record.only_fixed or (record.marks and "generic_plugin" not in record.marks))


def choose(records: Mapping[str, Op], seed: int, count: int, seen: Seen | None = None) -> Iterator[Draw]:
    """Yield the first `count` graphs of the seed. No pair comes twice, or is in `seen`, while others are left."""
    seen = seen or Seen()
    taken, novelty = set(seen.pairs), seen.novelty()
    kinds = {name: record.saved_as or name for name, record in records.items() if is_single_op(record)}
    for number in range(count):
        random = generator(seed_of("graph", seed, number))
        dtype = str(random.choice(list(_DTYPE_SHARES), p=list(_DTYPE_SHARES.values())))
        dynamic = str(random.choice(["", "n", "nd"], p=[0.5, 0.2, 0.3]))
        layout = str(random.choice(["nchw", "nhwc"], p=[0.7, 0.3]))
        names = sorted(name for name in kinds if storage_name(dtype) in records[name].axes["dtype"])
        weights = [(1 + novelty[kinds[name]]) ** 0.5 for name in names]
        shares = [weight / sum(weights) for weight in weights]
        for _ in range(_TRIES):
            first, second = map(str, random.choice(names, 2, p=shares))
            if (kinds[first], kinds[second]) not in taken and not (records[first].picks or records[first].jumps):
                break
        taken.add((kinds[first], kinds[second]))
        yield Draw(dtype, dynamic, layout, first, second, seed, number)


def storage_name(dtype: str) -> str:
    """Return the dtype that a record must list. Any fp32 op can be part of a TF32 engine."""
    return "fp32" if dtype == "tf32" else dtype
