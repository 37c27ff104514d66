from pathlib import Path

from tests.server import serving

PAGE = Path(__file__).parents[3] / "docs/serving.md"


def test_the_docs_give_the_status_of_a_wrong_topk(float_bundle):
    with serving(float_bundle) as server:
        status = server.request("/predict?topk=0", b"x").status
    assert status == 422
    (row,) = [line for line in PAGE.read_text().splitlines() if line.startswith(f"| {status} |")]
    assert "`topk`" in row
