import json

import jsonschema
import pytest
import yaml

from nightrig import paths
from nightrig.config.schema import FILES, schema_of

ROOT = paths.builtin_folder()
SHIPPED = {
    "matrix": [ROOT / "matrix.yaml", paths.PACKAGE / "starter" / "matrix.yaml"],
    "suite": [*ROOT.glob("pipelines/*.yaml"), *paths.PACKAGE.glob("starter/pipelines/*.yaml")],
    "device": list(ROOT.glob("images/*.yaml")),
    "triage": [paths.PACKAGE / "judge" / "rules.yaml"],
}


@pytest.mark.parametrize("name", FILES)
def test_the_published_schema_is_current(name):
    published = json.loads((ROOT / "schemas" / f"{name}.schema.json").read_text())
    assert published == schema_of(name), "run `nightrig init --schemas`"


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_files_fit_their_schema_and_a_typo_does_not(name):
    validator = jsonschema.Draft7Validator(schema_of(name))
    for file in SHIPPED[name]:
        data = json.loads(json.dumps(yaml.safe_load(file.read_text())))
        assert [error.message for error in validator.iter_errors(data)] == [], file
        assert not validator.is_valid(data | {"tiemout": 1})


def test_a_key_shows_its_default():
    suite = schema_of("suite")["properties"]
    assert (suite["min_tests"]["default"], suite["uses_device"]["default"]) == (1, True)
    assert suite["timeout"]["properties"]["test"]["default"] == 1800
    assert "default" not in suite["install"]
    assert "HF_*" in schema_of("nightrig")["properties"]["forward"]["default"]
