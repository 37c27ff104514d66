"""Decides which activations are quantized on each target.

Both targets quantize the input of every layer and the skip branch of a residual add. TensorRT wants no more: it
fuses a convolution, the add and the ReLU, and an extra quantizer would split them. ONNX Runtime uses an integer
kernel only where its inputs and its output are all quantized, so the CPU also quantizes the outputs of convolutions
and of residual adds.
"""

import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, fx

from deploykit.core.precision import Target
from deploykit.quant.folding import Names, attach, layer_of, module_path, op_of
from deploykit.quant.pact import Quantizer, Site

aten = torch.ops.aten
_BOTH: tuple[Target, ...] = ("cpu", "gpu")
_CPU: tuple[Target, ...] = ("cpu",)

# These only select values, so their output lies on the grid of their input.
_SELECTING = (aten.max_pool1d, aten.max_pool2d, aten.max_pool3d)
# These cannot make a negative value out of tensors that have none.
_SIGN_KEEPING = (
    *_SELECTING,
    *(aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d, aten.mean),
    *(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d),
    *(aten.reshape, aten.flatten, aten.permute, aten.transpose, aten.squeeze, aten.unsqueeze),
    *(aten.cat, aten.slice, aten.select, aten.split, aten.chunk, operator.getitem),
)


class _Edge(NamedTuple):
    targets: tuple[Target, ...]
    serves: frozenset[str]


def place(module: fx.GraphModule, input_bits: Mapping[str, int]) -> None:
    """Inserts a `Site` on each edge that some target quantizes. `input_bits` has each layer's width, by its name."""
    nodes = list(module.graph.nodes)
    edges = _edges(module, nodes)
    non_negative = _non_negative(nodes)
    names = Names()
    selects_from = {node: node.all_input_nodes[0] for node in nodes if op_of(node) in _SELECTING} | _reshuffled(nodes)
    keys: dict[fx.Node, str] = {}
    quantizers: dict[tuple[str, int], Quantizer] = {}
    for node in nodes:
        if node not in edges:
            continue
        key = keys[node] = keys.get(selects_from.get(node, node)) or names.unique(_name(module, node))
        bounded = key == "input" or op_of(node) in (aten.relu6, aten.hardtanh, aten.sigmoid, aten.hardsigmoid)
        sites: dict[tuple[int, tuple[Target, ...]], tuple[fx.Node, Site]] = {}
        for user, (targets, serves) in edges[node].items():
            layer = layer_of(module, user)
            bits = input_bits[layer.name] if layer else 8
            fresh = Quantizer(key if bits == 8 else f"{key}@{bits}", node not in non_negative, bounded, bits)
            quantizer = quantizers.setdefault((key, bits), fresh)
            if (bits, targets) not in sites:
                name = attach(module, f"site {quantizer.name}", site := Site(quantizer, targets))
                with module.graph.inserting_after(node):
                    sites[bits, targets] = module.graph.call_module(name, (node,)), site
            call, site = sites[bits, targets]
            user.replace_input_with(node, call)
            site.serves |= serves
            if layer:
                layer.input_scale = quantizer.scale
    module.recompile()


def _reshuffled(nodes: list[fx.Node]) -> dict[fx.Node, fx.Node]:
    """The tensors that are joined from pieces of one other, as by a temporal shift, each with that other."""
    origins: dict[fx.Node, fx.Node] = {}
    joined: set[fx.Node] = set()
    for node in nodes:
        tensors = _tensor_inputs(node)
        sources = {origins.get(source, source) for source in tensors}
        if len(sources) == 1 and (
            op_of(node) in (aten.reshape, aten.flatten, aten.slice, aten.cat) or _pads_with_zeros(node)
        ):
            origins[node] = sources.pop()
            if op_of(node) is aten.cat or joined.intersection(tensors):
                joined.add(node)
    return {node: origins[node] for node in joined}


def _tensor_inputs(node: fx.Node) -> list[fx.Node]:
    return [source for source in node.all_input_nodes if not isinstance(source.meta.get("val"), torch.SymInt)]


def _pads_with_zeros(node: fx.Node) -> bool:
    return op_of(node) in (aten.pad, aten.constant_pad_nd) and all(
        value in ("constant", 0, None) for value in node.args[2:]
    )


def _edges(module: fx.GraphModule, nodes: list[fx.Node]) -> dict[fx.Node, dict[fx.Node, _Edge]]:
    """For each tensor, the users that read it quantized: on which targets, and for the sake of which layers."""
    edges: dict[fx.Node, dict[fx.Node, _Edge]] = defaultdict(dict)
    feeds_a_layer: set[fx.Node] = set()  # what does not is the logits, where rounding would make ties
    for node in reversed(nodes):
        if any(user in feeds_a_layer or layer_of(module, user) for user in node.users):
            feeds_a_layer.add(node)

    def quantize(source: fx.Node, user: fx.Node, targets: tuple[Target, ...], layer: str) -> None:
        known = edges[source].get(user, _Edge(targets, frozenset()))
        edges[source][user] = _Edge(max(targets, known.targets, key=len), known.serves | {layer})

    def quantize_output(node: fx.Node, layer: str) -> fx.Node:
        end = _through_relu(node)
        if end in feeds_a_layer:
            for user in _readers(end):
                quantize(end, user, _CPU, layer)
        return end

    depth: dict[fx.Node, int] = {}
    conv_outputs: dict[fx.Node, str] = {}
    for node in nodes:
        layer = layer_of(module, node)
        depth[node] = max((depth[source] for source in node.all_input_nodes), default=0) + bool(layer)
        if layer:
            quantize(node.all_input_nodes[0], node, _BOTH, layer.name)
            if layer.is_conv:
                conv_outputs[quantize_output(node, layer.name)] = layer.name
        elif _adds_activations(node, depth) and node in feeds_a_layer:
            skip, main = sorted(node.all_input_nodes, key=lambda source: (depth[source], source in conv_outputs))
            if main in conv_outputs:
                quantize(skip, node, _BOTH, conv_outputs[main])
                quantize_output(node, conv_outputs[main])
    return edges


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if op_of(user) is not aten.sym_size]


def _is_relu(node: fx.Node) -> bool:
    return op_of(node) in (aten.relu, aten.relu6) or (op_of(node) is aten.hardtanh and node.args[1:2] == (0,))


def _through_relu(node: fx.Node) -> fx.Node:
    """Engines fuse a ReLU into the operator before it, so the quantizer goes after it."""
    readers = _readers(node)
    return readers[0] if len(readers) == 1 and _is_relu(readers[0]) else node


def _adds_activations(node: fx.Node, depth: dict[fx.Node, int]) -> bool:
    values = [source.meta.get("val") for source in node.all_input_nodes]
    return (
        op_of(node) is aten.add
        and not node.kwargs
        and len(values) == 2
        and len({str(value.shape) if isinstance(value, Tensor) else id(value) for value in values}) == 1
        and all(source.op != "get_attr" for source in node.all_input_nodes)
        and depth[node] > 0
    )


def _non_negative(nodes: list[fx.Node]) -> set[fx.Node]:
    """Known from the operators, never guessed from data: other data might go below zero."""
    found: set[fx.Node] = set()
    for node in nodes:
        tensors, op = _tensor_inputs(node), op_of(node)
        combines = op in (aten.add, aten.mul) and len(tensors) == 2 and not node.kwargs
        keeps_sign = op in _SIGN_KEEPING or combines or _pads_with_zeros(node)
        if _is_relu(node) or op in (aten.sigmoid, aten.hardsigmoid) or (keeps_sign and found.issuperset(tensors)):
            found.add(node)
    return found


def _name(module: fx.GraphModule, node: fx.Node) -> str:
    """The key in a calibration table: the path of the module that makes the tensor, and its operator."""
    if layer := layer_of(module, node):
        return f"{layer.name}:output"
    if not module_path(node) and len(node.meta.get("nn_module_stack", ())) < 2:
        return "input"
    return f"{module_path(node) or 'model'}:{getattr(op_of(node), '__name__', 'norm')}"
