"""Turns a captured program into a trainable graph in which each layer and its batch norm are one `Layer`."""

import copy
import operator
import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.fx.operator_schemas import normalize_function

from deploykit.compiler.graphs.capture import make_input_contiguous
from deploykit.compiler.quant.layer import Layer, Norm

aten = torch.ops.aten
_LAYERS = (aten.conv1d, aten.conv2d, aten.conv3d, aten.linear)
_NORM = aten._native_batch_norm_legit_no_training
_IDENTITIES = (aten.clone, aten.alias, aten.contiguous, aten.detach, aten.dropout, aten.feature_dropout)


def op_of(node: fx.Node) -> Any:
    """Returns the operator of a node, whatever its overload."""
    return getattr(node.target, "overloadpacket", node.target)


def submodule_of(module: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    """Returns the module that a node calls, or None if it calls none."""
    if node.op != "call_module":
        return None
    return module.get_submodule(str(node.target))


def layer_of(module: fx.GraphModule, node: fx.Node) -> Layer | None:
    """Returns the `Layer` that a node calls, or None if it does anything else."""
    found = submodule_of(module, node)
    return found if isinstance(found, Layer) else None


def module_path(node: fx.Node) -> str:
    """Returns the path, in the user's model, of the module that ran this node."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return ".".join(paths[-1].split(".")[1:]) if paths else ""


def unique_name(name: str, uses: Counter[str]) -> str:
    """Numbers a name from its second use on, which keeps names apart when one module runs several times."""
    uses[name] += 1
    return name if uses[name] == 1 else f"{name}#{uses[name]}"


def fold(program: ExportedProgram) -> fx.GraphModule:
    """Builds a graph with a `Layer` for each convolution and linear layer. It shares no tensor with the program."""
    captured = program.module(check_guards=False)
    graph = fx.Graph()
    outputs: Any = graph.graph_copy(captured.graph, {})
    graph.output(outputs[0] if len(outputs) == 1 else tuple(outputs))
    module = fx.GraphModule(captured, graph)
    _simplify(graph)

    uses = Counter[str]()
    for node in list(graph.nodes):
        if op_of(node) in _LAYERS:
            _replace_layer(module, node, uses)
        elif op_of(node) is _NORM:
            _replace_norm(module, node)
    graph.eliminate_dead_code()

    # Rebuilding keeps only the attributes that are still used.
    module = fx.GraphModule(module, graph)
    for node in graph.find_nodes(op="get_attr"):
        path, _, leaf = str(node.target).rpartition(".")
        owner = module.get_submodule(path)
        setattr(owner, leaf, copy.deepcopy(getattr(owner, leaf)))
    return module


def _simplify(graph: fx.Graph) -> None:
    """Removes the nodes that compute nothing, turns views into reshapes, and gives slice assignments a gradient."""
    for node in list(graph.nodes):
        if op_of(node) is aten._assert_tensor_metadata:
            graph.erase_node(node)
        elif op_of(node) in _IDENTITIES and not any(value is True for value in node.args[1:]):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
        elif node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # a view would fail on channels-last tensors
        elif node.target is aten.view_as_complex.default:  # it needs the contiguous copy that is removed above
            make_input_contiguous(node)
        elif node.target is aten.copy.default:  # what `y[..., :2] = x` becomes; it has no derivative
            place, values = node.args[:2]
            with graph.inserting_before(node):
                expanded = graph.call_function(aten.expand_as.default, (values, place))
            expanded.meta = dict(node.meta)
            node.target, node.args, node.kwargs = aten.type_as.default, (expanded, place), {}


def _constant(module: fx.GraphModule, node: fx.Node) -> Any:
    """Returns the value of a node that does not depend on the input, such as a standardised weight, or else None."""
    if node.op == "get_attr":
        return operator.attrgetter(str(node.target))(module).detach()
    if node.op != "call_function" or not callable(node.target):
        return None
    values = {}
    for source in node.all_input_nodes:
        values[source] = _constant(module, source)
        if values[source] is None:
            return None
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)


def _constants(module: fx.GraphModule, *arguments: Any) -> list[Any] | None:
    """Returns the values of optional tensor arguments, or None if one that is given is not constant."""
    values = {node: _constant(module, node) for node in arguments if node is not None}
    if not all(isinstance(value, Tensor) for value in values.values()):
        return None
    return [values.get(node) for node in arguments]


def _arguments(node: fx.Node) -> dict[str, Any]:
    """Returns all the arguments of a node by name, defaults included."""
    assert callable(node.target)
    normal = normalize_function(node.target, node.args, dict(node.kwargs), normalize_to_only_use_kwargs=True)
    assert normal is not None
    return dict(normal.kwargs)


def _replace_layer(module: fx.GraphModule, node: fx.Node, uses: Counter[str]) -> None:
    options = _arguments(node)
    x = options.pop("input")
    tensors = _constants(module, options.pop("weight"), options.pop("bias"))
    if tensors is None or tensors[0].ndim < 2 or _depends_on_nothing(x) or _takes_a_mean(x, tensors[0]):
        return
    assert callable(node.target)
    plain = {key: list(value) if isinstance(value, list) else value for key, value in options.items()}
    layer = Layer(unique_name(module_path(node) or "model", uses), node.target, plain, *tensors)
    _call(module, node, layer, x)


def _depends_on_nothing(node: fx.Node) -> bool:
    """Tells whether a node is constant. The exporter folds a layer on constants, such as one for position biases."""
    pending, seen = [node], {node}
    while pending:
        current = pending.pop()
        if current.op in ("placeholder", "call_module"):
            return False
        pending += [source for source in current.all_input_nodes if source not in seen]
        seen.update(current.all_input_nodes)
    return True


def _takes_a_mean(x: fx.Node, weight: Tensor) -> bool:
    """Tells whether a layer only takes the mean of a distribution, as YOLOv8 does to decode the side of a box."""
    while op_of(x) in (aten.reshape, aten.transpose, aten.permute):
        x = x.all_input_nodes[0]
    return len(weight) == 1 and op_of(x) in (aten.softmax, aten._softmax)


def _replace_norm(module: fx.GraphModule, node: fx.Node) -> None:
    """Folds a batch norm into the layer before it or, failing that, makes it a `Norm` of its own."""
    arguments = _arguments(node)
    tensors = _constants(module, *(arguments[key] for key in ("weight", "bias", "running_mean", "running_var")))
    reads_only_the_output = all(user.target is operator.getitem and user.args[1] == 0 for user in node.users)
    if tensors is None or not reads_only_the_output:
        return
    weight, bias, mean, var = tensors
    norm = Norm(module_path(node), weight, bias, mean, var, arguments["eps"])
    x = arguments["input"]
    layer = layer_of(module, x)
    if layer and _can_absorb_norm(layer, x):
        _replace_users(node, x)
        layer.norm = norm
        module.graph.erase_node(node)
    else:
        _replace_users(node, node)
        node.meta["val"] = x.meta["val"]
        _call(module, node, norm, x)


def _can_absorb_norm(layer: Layer, output: fx.Node) -> bool:
    if layer.norm or len(output.users) != 1:
        return False
    # A linear layer's channels are the norm's only in two dimensions.
    return layer.is_conv or output.meta["val"].ndim == 2


def _replace_users(norm: fx.Node, replacement: fx.Node) -> None:
    """Puts `replacement` in place of the nodes that take the first item of the tuple that a captured norm returns."""
    for user in list(norm.users):
        user.replace_all_uses_with(replacement)
        norm.graph.erase_node(user)


def _call(module: fx.GraphModule, node: fx.Node, submodule: Layer | Norm, x: fx.Node) -> None:
    """Turns `node` into a call of `submodule` on `x`."""
    name = attach(module, f"{type(submodule).__name__} {module_path(node)}", submodule)
    node.op = "call_module"
    node.target = name
    node.args = (x,)
    node.kwargs = {}


def attach(module: fx.GraphModule, wish: str, submodule: nn.Module) -> str:
    """Adds a submodule under a free name that is made from `wish`, and returns that name.

    Names come from the model's paths, not its nodes: training checkpoints store them, and tracers renumber nodes.
    """
    base = re.sub(r"\W", "_", wish.lower())
    name = base
    number = 1
    while hasattr(module, name):
        number += 1
        name = f"{base}__{number}"
    module.add_submodule(name, submodule)
    return name
