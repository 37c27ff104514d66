"""How many labels a review takes, and how often it passes an engine that keeps exactly what is wanted.

python benchmarks/review.py [cifar | simulated]

`cifar` exports ResNet-20 with 300 labelled and 5,000 unlabelled test images, in several seeded divisions, and answers
the review with the true labels. `simulated` draws the pool and the labelled inputs anew in each run, and looks at the
verdict after every few labels.
"""

import shutil
import sys
from collections import Counter

import numpy as np
from common import WORK, data_folder

import deploykit
from deploykit.api.data import open_for_bundle
from deploykit.common.bundle.measurements import Level
from deploykit.common.bundle.reader import Bundle
from deploykit.common.host.machine import CPU
from deploykit.common.tasks.comparisons import Tally
from deploykit.runtime.checks.evidence import UNKNOWN, Pair, Pool, Truth
from deploykit.runtime.checks.review import Review

LABELLED, UNLABELLED, DIVISIONS, RUNS, LEVEL = 300, 5000, 5, 200, 0.9
# The truth is always class 0.
KINDS = {"lost": ({1}, {0}), "gained": ({0}, {1}), "neither": ({1}, {2}), "same": ({0}, {0})}
PAIRS = [Pair(*map(frozenset, pair)) for pair in KINDS.values()]


def on_cifar(seed: int) -> None:
    folder, work = data_folder() / "cifar10", WORK / f"review-{seed}"
    test, order = dict(np.load(folder / "test.npz")), np.random.default_rng(seed).permutation(10_000)
    val, pool = (
        {key: test[key][rows] for key in test} for rows in np.split(order, [LABELLED, LABELLED + UNLABELLED])[:2]
    )
    shutil.rmtree(work, ignore_errors=True)
    source = {"recipe": "cifar10-resnet20", "checkpoint": folder / "resnet20-12fca82f.th", "allow_pickle": True}
    data = {"data": pool["images"], "val": (val["images"], val["labels"])}
    bundle = Bundle.open(deploykit.export(**source, **data, quant="ptq", out=work / "bundle"))
    review, answers = Review(bundle, open_for_bundle(pool["images"], bundle.manifest), CPU), work / "answers.csv"
    review.open(answers, add_questions=True)
    advised = review.judge()[0].differences.to_label or 0
    while waiting := review.waiting():
        review.answer(answers, review.questions[waiting[0]][0], str(pool["labels"][waiting[0]]))
    result = deploykit.verify(bundle.folder, pool["images"], answers=answers)
    found, at_export = result.accuracy.differences, bundle.manifest.outcome_of(bundle.manifest.accuracy)
    cells = (seed, at_export, f"{found.differing} of {found.inputs}", advised, found.labelled, result.outcome)
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def simulated(kept: float, gained: float, skipped: str, random: np.random.Generator) -> tuple[str, int]:
    """Returns a verdict, and the labels until then. Inputs of the kind `skipped` never get one."""
    shares = [gained + (1 - kept) * LEVEL, gained, gained / 2]
    kinds = random.choice(4, UNLABELLED, p=[*shares, 1 - sum(shares)])
    level = Level(LABELLED, LABELLED, random.binomial(LABELLED, LEVEL))
    pairs = {row.to_bytes(4): PAIRS[kind] for row, kind in enumerate(kinds)}
    pool, truths = Pool(pairs, [Tally("top-1")], {"top-1": level}), {}
    waiting, step = list(pool.differing), max(1, len(pool.differing) // 20)
    while (verdict := pool.judge(truths, 0.99)[0][0].verdict) == "warn" and len(truths) < len(waiting):
        for digest in waiting[len(truths) : len(truths) + step]:
            is_skipped = list(KINDS)[kinds[int.from_bytes(digest)]] == skipped
            truths[digest] = UNKNOWN if is_skipped else Truth(frozenset([0]))
    return verdict, len(truths)


if __name__ == "__main__":
    if sys.argv[1:] != ["simulated"]:
        print("| Seed | At export | Differ | Labels advised | Labels given | Verdict |")
        for seed in range(DIVISIONS):
            on_cifar(seed)
    if sys.argv[1:] != ["cifar"]:
        print("| Keeps | Gained | Skipped | Passed | Failed | Median labels |")
        at_the_limit = [
            (0.99, 0, ""),
            (0.99, 0.003, ""),
            (0.99, 0.02, ""),
            (0.99, 0.003, "lost"),
            (0.99, 0.003, "gained"),
        ]
        for case in (*at_the_limit, (1, 0.003, ""), (1, 0.01, ""), (0.97, 0.003, "")):
            random, runs = np.random.default_rng(0), RUNS if case in at_the_limit else RUNS // 2
            verdicts, labels = zip(*(simulated(*case, random) for _ in range(runs)), strict=True)
            rates = (f"{Counter(verdicts)[verdict] / runs:.1%}" for verdict in ("pass", "fail"))
            print("|", " | ".join(map(str, (*case, *rates, np.median(labels)))), "|", flush=True)
