import random

import pytest

from nightrig.report.text import decoded_id


@pytest.mark.parametrize(
    ("test", "shown"),
    [
        (r"t.py::test_load[\u6a21\u578b-caf\xe9-\U0001f642]", "t.py::test_load[模型-café-🙂]"),
        (r"t.py::test_path[C:\\u6a21]", None),
        (r"t.py::test_control[\n\x1b\x9b\u202e\ud800\u0041\U00110000]", None),
        (r"odd\u6a21.py::test_a", None),
    ],
)
def test_only_printable_characters_in_parameters_are_decoded(test, shown):
    assert decoded_id(test) == (shown or test)


def test_decoding_undoes_the_escapes_of_pytest():
    chance = random.Random(18)
    for _ in range(300):
        parameter = "".join(chance.choices("模型é🙂\\ux0e9[] ", k=8))
        escaped = parameter.encode("unicode_escape").decode()
        assert decoded_id(f"t.py::t[{escaped}]") == "t.py::t[{}]".format(parameter.replace("\\", "\\\\"))
