import numpy as np
import pytest

from dkt.classify.encoders.affine import Affine


@pytest.mark.parametrize(("count", "terms", "width"), [(1, 1, 1), (6, 384, 64), (47, 33, 1000)])
def test_the_map_equals_numpys_and_a_row_does_not_depend_on_others(count, terms, width):
    rng = np.random.default_rng(0)
    rows, matrix, offsets = map(rng.standard_normal, [(count, terms), (terms, width), width])
    affine = Affine(matrix, offsets, -np.inf)
    out = affine(rows)
    np.testing.assert_allclose(out[:, :width], rows @ matrix + offsets, atol=1e-4)
    assert (out[:, width:] == -np.inf).all()
    assert np.array_equal(affine(rows[-1:]), out[-1:])
    with pytest.raises(ValueError, match=f"not {terms}"):
        affine(np.zeros((1, terms + 1)))
