import numpy as np

import fplint


def test_numpy_strings_beside_the_numbers_are_compared_as_text():
    def result(*names):
        return {"names": np.array(names), "best": np.array(names)[0], "scores": np.ones(2)}

    assert fplint.compare(result("cat", "dog"), result("cat", "dog")).verdict == "identical"
    assert fplint.compare(result("cat", "dog"), result("cat", "fox")).verdict == "different"
