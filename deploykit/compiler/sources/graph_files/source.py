"""A graph's file as a model to export, with what the file says about itself."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from deploykit.common.host.textfiles import as_text
from deploykit.compiler.sources import ultralytics
from deploykit.compiler.sources.graph_files.module import OnnxModule
from deploykit.compiler.sources.graph_files.reading import load_graph
from deploykit.compiler.sources.source import ModelRequest, SourceModel
from deploykit.errors import UsageError


def build(request: ModelRequest) -> SourceModel:
    if request.arguments:
        raise UsageError(f"{request.name} is a finished graph, so it takes no `model_args`; leave them out.")
    graph = load_graph(request.name, allow_pickle=request.allow_pickle, input_shape=request.input_shape)
    assert isinstance(graph, OnnxModule)
    channels, *_, height, width = graph.input_shape
    settings: dict[str, Any] = {"input_size": (height, width)} if height and width else {}
    if graph.input_type.kind == "u":  # it takes the levels as they are
        settings |= {"mean": (0.0,) * channels, "std": (1 / 255,) * channels}
    if graph.channels_last:
        graph.register_forward_hook(_with_channels_second)
    built = SourceModel(graph, as_text(Path(request.name).name), settings, licence=graph.metadata.get("license"))
    return ultralytics.with_metadata(built, graph.metadata, channels)


def _with_channels_second(_: nn.Module, inputs: tuple[Tensor], returned: Any) -> Any:
    """Moves the channels of each map that has them last, as those of a graph from TensorFlow have."""
    height, width = map(int, inputs[0].shape[-2:])

    def has_shape_of_image(rows: int, columns: int) -> bool:
        return abs(rows * width - columns * height) < max(height, width)  # to within a pixel of the map

    def moved(output: Tensor) -> Tensor:
        sides = tuple(map(int, output.shape[1:]))
        is_last = len(sides) == 3 and has_shape_of_image(*sides[:2]) and not has_shape_of_image(*sides[1:])
        return output.movedim(-1, 1) if is_last else output

    return moved(returned) if isinstance(returned, Tensor) else type(returned)(*map(moved, returned))
