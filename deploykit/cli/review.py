"""`deploykit review`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from deploykit.cli import options
from deploykit.cli.options import bundle_path
from deploykit.cli.output import print_text


def review(
    data: Annotated[Path, Argument(help="Inputs like those of production, without labels. Thousands work best.")],
    answers: Annotated[Path, Option(metavar="FILE.csv", help="Where the labels are kept. A review resumes from it.")],
    no_page: Annotated[bool, Option("--no-page", help="Only write that file, to fill in with a spreadsheet.")] = False,
    bundle: options.Bundle = None,
    keep: options.Keep = None,
    device: options.Device = "auto",
    port: Annotated[int, Option(min=0, max=65535, help="Of the page. Default: any free one.")] = 0,
) -> None:
    """Decide the accuracy gate by labelling only the inputs on which the engine and float differ.

    Example: deploykit review photos/ --answers answers.csv
    """
    from deploykit.api.data import open_for_bundle
    from deploykit.api.verification import open_for_gate
    from deploykit.common.host.machine import Device
    from deploykit.runtime.checks.review import Review, check_reviewable, options_of

    opened = open_for_gate(bundle_path(bundle), keep)
    check_reviewable(opened, answers, must_exist=False)
    under_way = Review(opened, open_for_bundle(data, opened.manifest, labelled=False), Device.parse(device))
    under_way.open(answers, add_questions=True)
    if under_way.waiting() and not no_page:
        from deploykit.runtime.serving.review_page import ask

        ask(under_way, answers, port)

    accuracy, _ = under_way.judge()
    flags = options_of(opened.folder, answers, keep)
    lines = [f"accuracy: {accuracy}: {opened.manifest.outcome_of(accuracy)}"]
    if accuracy.verdict == "warn":
        lines[0] += f": {accuracy.doubt_with(str(data), flags)}"
    if waiting := under_way.waiting():
        lines.append(
            f"In some precision that may answer, {len(waiting)} inputs differ from float and have no label. "
            f"Fill in `label` in {answers}, from the top, with the right class, `other` or `skip`."
        )
    elif accuracy.verdict == "warn" and (found := accuracy.differences) and found.labelled < found.differing:
        lines.append(f"The skipped inputs count against the engine, so label what you can of them in {answers}.")
    lines.append(f"To store the verdict, run `deploykit verify {shlex.quote(str(data))} {flags} --save`.")
    print_text(*lines)
