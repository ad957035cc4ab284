"""PyTorch's ATen operators, by their names and with their argument orders: `einloom.aten.avg_pool2d_backward(...)`."""

from einloom.aten.core import CORE, FOREACH
from einloom.aten.elementwise import ACTIVATION, LOSS, POINTWISE
from einloom.aten.kinds import LAYOUT, NESTED, QUANT, SPARSE
from einloom.aten.layers import LAYER
from einloom.aten.packet import Packet
from einloom.aten.recurrent import RNN
from einloom.aten.reductions import DISTANCE, LINALG, NORM, REDUCE
from einloom.aten.spatial import CONV, PAD, POOL, RESAMPLE
from einloom.aten.tensors import CREATE, INDEX, RANDOM, SHAPE, STORAGE, UNIQUE

FAMILIES = {
    "reduce": REDUCE, "pointwise": POINTWISE, "loss": LOSS, "activation": ACTIVATION, "pool": POOL, "pad": PAD,
    "resample": RESAMPLE, "norm": NORM, "conv": CONV, "rnn": RNN, "distance": DISTANCE, "linalg": LINALG,
    "shape": SHAPE, "index": INDEX, "unique": UNIQUE, "create": CREATE, "random": RANDOM, "storage": STORAGE,
    "sparse": SPARSE, "quant": QUANT, "nested": NESTED, "layout": LAYOUT, "core": CORE,
    "layer": LAYER, "foreach": FOREACH,
}  # fmt: skip

OPERATORS = {name: packet for table in FAMILIES.values() for name, packet in table.items()}
globals().update(OPERATORS)


def __getattr__(name: str) -> Packet:
    raise AttributeError(f"einloom.aten has no operator {name!r}; docs/operators.md lists those that it has")
