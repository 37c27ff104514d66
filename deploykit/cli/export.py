"""`deploykit export`."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from deploykit.cli import options
from deploykit.cli.options import Command
from deploykit.common.host.memory import keep_freed_memory


class ExportCommand(Command):
    """Lists the tasks only when its own help is shown, since their registry takes long to import."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        from deploykit.common.tasks.registry import TASKS

        task: Any = next(option for option in self.params if option.name == "task")
        task.help = task.help.format(tasks=", ".join(TASKS))
        super().format_help(ctx, formatter)


def export(
    context: Context,
    model: Annotated[
        str | None,
        Argument(
            help="An ONNX file, a timm name, hf-hub:OWNER/NAME, local-dir:FOLDER, cifar_resnet20, torchvision:NAME, "
            "hf:OWNER/NAME, file.py:factory or package.module:factory; for video, also tsm: or tsn: before one of "
            "these. ssd: or fcn: before a timm name makes a detector or a segmenter. "
            "Default: resnet50.a1_in1k.",
            show_default=False,
        ),
    ] = None,
    checkpoint: Annotated[
        list[str] | None, Option(metavar="FILE_OR_URL", help="Weights; several apply in order.")
    ] = None,
    checkpoint_key: Annotated[str | None, Option(metavar="KEY", help="Which set of weights in the file.")] = None,
    ema: Annotated[bool, Option("--ema", help="Take the EMA weights, not the raw ones.")] = False,
    ignore: Annotated[list[str] | None, Option(metavar="REGEX", help="Leave out the keys that match.")] = None,
    rename: Annotated[list[str] | None, Option(metavar="REGEX=NEW", help="Rewrite the keys that match.")] = None,
    drop_mismatched: Annotated[bool, Option("--drop-mismatched", help="Leave out tensors of other shapes.")] = False,
    allow_pickle: options.AllowPickle = False,
    num_classes: Annotated[int | None, Option(help="Size of the classifier. 0 removes it.")] = None,
    labels: Annotated[Path | None, Option(help="A file of class names, one a line.")] = None,
    reduce_labels: options.ReduceLabels = None,
    allow_random_weights: Annotated[
        bool, Option("--allow-random-weights", help="Export even if some weights were never loaded.")
    ] = False,
    task: Annotated[str | None, Option(help="auto (default), {tasks}.")] = None,
    head: Annotated[str | None, Option(metavar="NAME_OR_INDEX", help="Which output, if the model has several.")] = None,
    box_layout: Annotated[
        str | None, Option(help="yolov5, yolov8, yolox or rows: boxes and scores in one tensor. Default: detected.")
    ] = None,
    threshold: options.Threshold = None,
    quant: Annotated[str | None, Option(help="none (default), fp16, ptq (calibrate) or pact (also train).")] = None,
    bits: Annotated[int | None, Option(help="Width of weights and activations, 2 to 8. Default: 8.")] = None,
    data: Annotated[Path | None, Option(help="Inputs to calibrate and train on; no labels needed.")] = None,
    val: Annotated[Path | None, Option(help="Labelled inputs for the accuracy gate.")] = None,
    accelerate: Annotated[
        bool, Option("--accelerate", help="Search on --data for a bundle that is faster than plain int8.")
    ] = False,
    student: Annotated[
        str | None, Option(metavar="MODEL", help="A smaller model that --accelerate teaches to answer first.")
    ] = None,
    keep: Annotated[float | None, Option(help="The fraction of float's metrics to keep. Default: 0.99.")] = None,
    search_minutes: Annotated[float | None, Option(help="How long --accelerate may search. Default: 10.")] = None,
    strict: options.Strict = False,
    baseline: options.Baseline = None,
    calib: Annotated[Path | None, Option(help="Reuse a calibration table, or a bundle's.")] = None,
    target: Annotated[str | None, Option(help="cpu (default) or gpu: the grid that is fitted.")] = None,
    input_size: Annotated[tuple[int, int] | None, Option(metavar="H W", help="What the network takes.")] = None,
    resize: Annotated[int | None, Option(help="The shorter side before the centre crop.")] = None,
    resize_to: Annotated[
        tuple[int, int] | None, Option(metavar="H W", help="Stretch to this size, with no crop.")
    ] = None,
    letterbox: Annotated[bool, Option("--letterbox", help="Fit inside the input size and pad.")] = False,
    pad_at: Annotated[str | None, Option(help="Where a letterbox puts the image: centre (default) or corner.")] = None,
    pad_colour: Annotated[
        tuple[int, int, int] | None, Option(metavar="R G B", help="Of the padding, 0 to 255. Default: black.")
    ] = None,
    tile: Annotated[bool, Option("--tile", help="Cut a large image into tiles of the input size.")] = False,
    tile_overlap: Annotated[float | None, Option(help="The fraction that two tiles share. Default: 0.25.")] = None,
    interpolation: Annotated[str | None, Option(help="nearest, bilinear, bicubic, lanczos or box.")] = None,
    mean: Annotated[tuple[float, float, float] | None, Option(metavar="R G B", help="On a scale of 0 to 1.")] = None,
    std: Annotated[tuple[float, float, float] | None, Option(metavar="R G B", help="On a scale of 0 to 1.")] = None,
    alpha: Annotated[
        str | None, Option(help="Behind transparent parts: white, black or drop. Default: as the transform does.")
    ] = None,
    transform: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="Your evaluation transform, to read or check these.")
    ] = None,
    max_batch: Annotated[int | None, Option(help="The largest batch of one engine call. Default: 32.")] = None,
    device: options.RecipeDevice = None,
    recipe: Annotated[str | None, Option(metavar="NAME_OR_FILE", help="A recipe, which flags override.")] = None,
    settings: options.Settings = None,
    out: Annotated[Path | None, Option("--out", "-o", help="The bundle to write. Default: ./bundle.")] = None,
    verbose: Annotated[bool, Option("--verbose", help="Also print each stage's check and every measure.")] = False,
) -> None:
    """Turn a model into a checked bundle.

    Example: deploykit export resnet18.a1_in1k --quant pact --data photos/
    """
    from deploykit.common.config.recipes import build_recipe

    # Each flag is the recipe field of its name. A switch or a list that was not given must not override the recipe.
    flags = {name: value for name, value in context.params.items() if name not in ("recipe", "settings", "verbose")}
    flags = {name: value for name, value in flags.items() if value is not False and value not in ((), [])}
    flags["reduce_labels"] = reduce_labels  # here False is a choice
    built = build_recipe(recipe, flags, settings or ())

    from deploykit.compiler.export.steps import run_export  # only now: a wrong flag need not wait for torch
    from deploykit.compiler.training.devices import respect_quota

    if verbose:
        logging.getLogger("deploykit").setLevel(logging.DEBUG)
    keep_freed_memory()
    respect_quota()
    run_export(built)
