import ml_dtypes
import numpy as np
import pytest

import fplint


def test_numpy_strings_beside_the_numbers_are_compared_as_text():
    def result(*names):
        return {"names": np.array(names), "best": np.array(names)[0], "scores": np.ones(2)}

    assert fplint.compare(result("cat", "dog"), result("cat", "dog")).verdict == "identical"
    assert fplint.compare(result("cat", "dog"), result("cat", "fox")).verdict == "different"


@pytest.mark.parametrize("dtype", [np.longdouble, object, ml_dtypes.float8_e4m3, ml_dtypes.float4_e2m1fn])
def test_an_array_that_torch_cannot_hold_is_refused_with_advice_that_works(dtype):
    array = np.ones(3, dtype)
    with pytest.raises(fplint.FplintError, match=rf"array of {array.dtype}: .*astype\('float64'\)"):
        fplint.compare(array, array)
    assert fplint.compare(array.astype("float64"), np.ones(3)).verdict == "identical"
