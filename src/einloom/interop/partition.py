"""Splits the joint graph of a training step, and so decides what the forward pass saves and in which layout."""

from __future__ import annotations

from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node

from einloom.interop.nodes import aten, is_view

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_FEW_CHANNELS = 8  # fewer do not fill a vector


def _shape(node: Node) -> str:
    """As text, since comparing symbolic sizes would add guards."""
    return str(getattr(node.meta.get("val"), "shape", None))


def _copy(node: Node, memory_format: torch.memory_format) -> Node:
    graph = node.graph
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node):
        copy = graph.call_function(aten.clone.default, (node,), {"memory_format": memory_format})
    copy.meta["val"] = node.meta["val"].clone(memory_format=memory_format)
    return copy


def _save_channels_last(forward: GraphModule, backward: GraphModule, first: int) -> None:
    """Convolutions want their channels innermost, so saving feature maps as PyTorch does would transpose them twice.

    The saved values are the forward graph's results from `first` on. The copies added here fuse away.
    """
    convolutions = forward.graph.find_nodes(op="call_function", target=aten.convolution.default)
    maps = {_shape(each) for node in convolutions for each in (node, node.all_input_nodes[0])}
    placeholders = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    output: Any = forward.graph.output_node()
    results = list(output.args[0])
    for place, saved in enumerate(results[first:], first):
        if saved.op != "call_function" or is_view(saved) or saved in results[:first] or _shape(saved) not in maps:
            continue
        value = saved.meta["val"]
        if value.ndim in _CHANNELS_LAST and value.is_contiguous() and value.shape[1] >= _FEW_CHANNELS:
            results[place], given = _copy(saved, _CHANNELS_LAST[value.ndim]), placeholders[saved.name]
            restored = _copy(given, torch.contiguous_format)
            given.replace_all_uses_with(restored, lambda user, restored=restored: user is not restored)
            given.meta["val"] = results[place].meta["val"]
    output.args = (tuple(results),)


def partition(joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> tuple[GraphModule, ...]:
    """PyTorch's minimum cut, which recomputes in the backward pass whatever fuses there."""
    halves = min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    _save_channels_last(*halves, num_fwd_outputs)
    return halves
