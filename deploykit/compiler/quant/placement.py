"""Decides which activations are quantized on each target.

Both targets quantize the input of every layer and the skip branch of a residual add. TensorRT wants no more: it
fuses a convolution, the add and the ReLU, and an extra quantizer would split them. ONNX Runtime uses an integer
kernel only where its inputs and its output are all quantized, so the CPU also quantizes the outputs of convolutions
and of residual adds. It does not where a function such as a hard-swish or a SiLU comes next: OpenVINO, the faster
engine, fuses that function in float, and rounding twice there costs a MobileNet several points of accuracy.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, fx

from deploykit.common.core.precision import TARGETS, Target
from deploykit.compiler.quant.folding import attach, layer_of, module_path, op_of, submodule_of, unique_name
from deploykit.compiler.quant.pact import Quantizer, Site

aten = torch.ops.aten
_CPU: tuple[Target, ...] = ("cpu",)

# These only select values, so their output lies on the grid of their input.
_SELECTING = (aten.max_pool1d, aten.max_pool2d, aten.max_pool3d)
_WITH_INTEGER_KERNELS = (*_SELECTING, aten.relu, aten.relu6, aten.hardtanh, aten.add, aten.cat)
# These cannot make a negative value out of tensors that have none.
_SIGN_KEEPING = (
    *_SELECTING,
    *(aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d, aten.mean),
    *(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d),
    *(aten.reshape, aten.flatten, aten.permute, aten.transpose, aten.squeeze, aten.unsqueeze),
    *(aten.cat, aten.slice, aten.select, aten.split, aten.chunk, operator.getitem),
)


class _Edge(NamedTuple):
    """Says on which targets one node reads a tensor quantized, and for the sake of which layers."""

    targets: tuple[Target, ...]
    serves: frozenset[str]


def insert_quantizers(module: fx.GraphModule, input_bits: Mapping[str, int]) -> None:
    """Inserts a `Site` on each edge that some target quantizes. `input_bits` has each layer's width, by its name."""
    nodes = list(module.graph.nodes)
    edges = _edges(module, nodes)
    non_negative = _non_negative(nodes)
    uses = Counter[str]()
    # A tensor that only holds values of another shares that one's key, and so its quantizer.
    selects_from = {node: node.all_input_nodes[0] for node in nodes if op_of(node) in _SELECTING}
    selects_from |= _reshuffled(nodes)
    keys: dict[fx.Node, str] = {}
    quantizers: dict[tuple[str, int], Quantizer] = {}
    for node in nodes:
        if node not in edges:
            continue
        origin = selects_from.get(node, node)
        key = keys[node] = keys.get(origin) or unique_name(_name(module, node), uses)
        signed = node not in non_negative
        bounded = key == "input" or op_of(node) in (aten.relu6, aten.hardtanh, aten.sigmoid, aten.hardsigmoid)
        sites: dict[tuple[int, tuple[Target, ...]], tuple[fx.Node, Site]] = {}
        for user, (targets, serves) in edges[node].items():
            layer = layer_of(module, user)
            bits = input_bits[layer.name] if layer else 8
            is_new = (key, bits) not in quantizers
            if is_new:
                name = key if bits == 8 else f"{key}@{bits}"
                quantizers[key, bits] = Quantizer(name, signed, bounded, bits)
            quantizer = quantizers[key, bits]
            if (bits, targets) not in sites:
                site = Site(quantizer, targets, owns_it=is_new)
                with module.graph.inserting_after(node):
                    call = module.graph.call_module(attach(module, f"site {quantizer.name}", site), (node,))
                sites[bits, targets] = call, site
            call, site = sites[bits, targets]
            user.replace_input_with(node, call)
            site.serves |= serves
            if layer:
                layer.input_scale = quantizer.scale
    module.recompile()


def sites_after_sums(module: fx.GraphModule) -> list[Site]:
    """Finds the sites that quantize the output of a residual block."""
    sums = [node for node in module.graph.nodes if op_of(node) is aten.add and len(_tensor_inputs(node)) == 2]
    readers = (submodule_of(module, reader) for node in sums for reader in _readers(_through_relu(node)))
    return [reader for reader in readers if isinstance(reader, Site)]


def _reshuffled(nodes: list[fx.Node]) -> dict[fx.Node, fx.Node]:
    """Maps each tensor that is joined from pieces of one other, as by a temporal shift, to that other."""
    origins: dict[fx.Node, fx.Node] = {}
    joined: set[fx.Node] = set()
    for node in nodes:
        tensors = _tensor_inputs(node)
        sources = {origins.get(source, source) for source in tensors}
        only_moves = op_of(node) in (aten.reshape, aten.flatten, aten.slice, aten.cat) or _pads_with_zeros(node)
        if len(sources) == 1 and only_moves:
            origins[node] = sources.pop()
            if op_of(node) is aten.cat or joined.intersection(tensors):
                joined.add(node)
    return {node: origins[node] for node in joined}


def _tensor_inputs(node: fx.Node) -> list[fx.Node]:
    return [source for source in node.all_input_nodes if not isinstance(source.meta.get("val"), torch.SymInt)]


def _pads_with_zeros(node: fx.Node) -> bool:
    if op_of(node) not in (aten.pad, aten.constant_pad_nd):
        return False
    return all(value in ("constant", 0, None) for value in node.args[2:])


def _edges(module: fx.GraphModule, nodes: list[fx.Node]) -> dict[fx.Node, dict[fx.Node, _Edge]]:
    """Finds, for each tensor, the users that read it quantized."""
    edges: dict[fx.Node, dict[fx.Node, _Edge]] = defaultdict(dict)
    feeds_a_layer: set[fx.Node] = set()  # what does not is the logits, where rounding would make ties
    for node in reversed(nodes):
        if any(user in feeds_a_layer or layer_of(module, user) for user in node.users):
            feeds_a_layer.add(node)

    def quantize(source: fx.Node, user: fx.Node, targets: tuple[Target, ...], layer: str) -> None:
        known = edges[source].get(user, _Edge(targets, frozenset()))
        wider_targets = max(targets, known.targets, key=len)
        edges[source][user] = _Edge(wider_targets, known.serves | {layer})

    def quantize_output(node: fx.Node, layer: str) -> None:
        end = _through_relu(node)
        if end in feeds_a_layer:
            for user in _readers(end):
                quantize(end, user, _CPU, layer)

    depth: dict[fx.Node, int] = {}  # the number of layers on the longest path to each node
    conv_outputs: dict[fx.Node, str] = {}
    for node in nodes:
        layer = layer_of(module, node)
        depth[node] = max((depth[source] for source in node.all_input_nodes), default=0)
        if layer:
            depth[node] += 1
            quantize(node.all_input_nodes[0], node, TARGETS, layer.name)
            if layer.is_conv:
                conv_outputs[_through_relu(node)] = layer.name
                if _through_relu(node) in feeds_a_layer:  # it is named even so, since tables number a ReLU's calls
                    edges.setdefault(_through_relu(node), {})
                if _goes_on_in_integers(module, node):
                    quantize_output(node, layer.name)
        elif _adds_activations(node, depth) and node in feeds_a_layer:
            # The main branch is the deeper one. Of two equally deep, it is the one that ends in a convolution.
            skip, main = sorted(node.all_input_nodes, key=lambda source: (depth[source], source in conv_outputs))
            if main in conv_outputs:
                quantize(skip, node, TARGETS, conv_outputs[main])
                quantize_output(node, conv_outputs[main])
    return edges


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if op_of(user) is not aten.sym_size]


def _is_relu(node: fx.Node) -> bool:
    return op_of(node) in (aten.relu, aten.relu6) or (op_of(node) is aten.hardtanh and node.args[1:2] == (0,))


def _goes_on_in_integers(module: fx.GraphModule, conv: fx.Node) -> bool:
    """Says whether what reads a convolution's output has an integer kernel. A squeeze-excite gate has none."""
    end = _through_relu(conv)
    if end is not conv:
        return not any(op_of(reader) is aten.mul for reader in _readers(end))
    return all(layer_of(module, reader) or op_of(reader) in _WITH_INTEGER_KERNELS for reader in _readers(conv))


def _through_relu(node: fx.Node) -> fx.Node:
    """Engines fuse a ReLU into the operator before it, so the quantizer goes after it."""
    readers = _readers(node)
    return readers[0] if len(readers) == 1 and _is_relu(readers[0]) else node


def _adds_activations(node: fx.Node, depth: dict[fx.Node, int]) -> bool:
    """Says whether a node is a plain sum of two activations of one shape, as in a residual connection."""
    sources = node.all_input_nodes
    if op_of(node) is not aten.add or node.kwargs or len(sources) != 2 or depth[node] == 0:
        return False
    if any(source.op == "get_attr" for source in sources):
        return False
    left, right = (source.meta.get("val") for source in sources)
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return str(left.shape) == str(right.shape)
    return left is right


def _non_negative(nodes: list[fx.Node]) -> set[fx.Node]:
    """Finds the tensors that cannot be negative.

    It goes by the operators and never guesses from data, since other data might go below zero.
    """
    found: set[fx.Node] = set()
    for node in nodes:
        tensors = _tensor_inputs(node)
        op = op_of(node)
        combines = op in (aten.add, aten.mul) and len(tensors) == 2 and not node.kwargs
        keeps_sign = op in _SIGN_KEEPING or combines or _pads_with_zeros(node)
        if _is_relu(node) or op in (aten.sigmoid, aten.hardsigmoid) or (keeps_sign and found.issuperset(tensors)):
            found.add(node)
    return found


def _name(module: fx.GraphModule, node: fx.Node) -> str:
    """Returns a tensor's key in a calibration table: the path of the module that makes the tensor, and its operator."""
    if layer := layer_of(module, node):
        return f"{layer.name}:output"
    if not module_path(node) and len(node.meta.get("nn_module_stack", ())) < 2:
        return "input"
    return f"{module_path(node) or 'model'}:{getattr(op_of(node), '__name__', 'norm')}"
