import numpy as np
import pytest

from tests.support import logit_error


def test_one_logit_has_the_error_of_the_two_logits_that_it_stands_for():
    expected = np.float32([[3], [-4]])
    actual = np.float32([[3.5], [-4]])
    assert logit_error(actual, expected) == pytest.approx(0.1)
    assert logit_error(actual * [-0.5, 0.5], expected * [-0.5, 0.5]) == pytest.approx(0.1)
