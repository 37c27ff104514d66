"""A program written against an earlier release keeps working."""

from pathlib import Path

from tests.released.surface import signature_facts, surface

CHANGED = ["call prepare_qat takes freeze_norms = False"]
"""Each has its upgrade step in CHANGELOG.md."""


def test_every_name_argument_flag_json_key_and_route_of_a_release_is_still_there():
    records = list(Path(__file__).parent.glob("*.txt"))
    released = {fact for record in records for fact in record.read_text().splitlines()}
    assert released
    assert sorted(released - surface()) == CHANGED


def test_a_changed_signature_would_be_noticed_but_a_new_keyword_is_free():
    before = set(signature_facts("f", lambda path, topk=5: None))
    assert before <= set(signature_facts("f", lambda path, topk=5, *, head=None: None))
    for broken in (lambda file, topk=5: None, lambda path, topk=3: None, lambda path, head=None, topk=5: None):
        assert not before <= set(signature_facts("f", broken))
