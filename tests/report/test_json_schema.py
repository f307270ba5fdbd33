import json
from pathlib import Path

import jsonschema
import pytest

from nightrig import paths
from nightrig.report import write_reports
from nightrig.report.json_schema import run_schema
from support.example_runs import night

PUBLISHED = json.loads((paths.builtin_folder() / "schemas" / "run.schema.json").read_text())


def test_the_published_schema_is_current_and_describes_the_main_keys():
    assert json.loads(json.dumps(run_schema())) == PUBLISHED, "run `nightrig init --schemas`"
    jsonschema.Draft202012Validator.check_schema(PUBLISHED)
    for value in (PUBLISHED, PUBLISHED["$defs"]["JobResult"], PUBLISHED["$defs"]["TestResult"]):
        assert [key for key, each in value["properties"].items() if "description" not in each] == []


def test_a_run_of_the_first_release_fits():
    (stored,) = Path(__file__).parents[1].glob("formats/1/store/*/run.json")
    jsonschema.validate(json.loads(stored.read_text()), PUBLISHED)


def test_a_run_with_everything_fits_and_a_wrong_value_does_not(tmp_path):
    write_reports(night(), tmp_path)
    run = json.loads((tmp_path / "run.json").read_text())
    jsonschema.validate(run, PUBLISHED)
    run["jobs"][0]["tests"][0]["outcome"] = "green"
    with pytest.raises(jsonschema.ValidationError, match="green"):
        jsonschema.validate(run, PUBLISHED)
