"""Defines triage rules, as `triage.yaml` lists them."""

from typing import Annotated

from nightrig.values.base import Value, doc
from nightrig.values.baseline import Failure
from nightrig.values.result import Category


class Rule(Value, frozen=True):
    name: Annotated[str, doc("The cause, in a few words.")]
    category: Category
    match: Annotated[tuple[str, ...], doc("Regular expressions, of which one must be found.")] = ("",)
    hint: Annotated[str, doc("What to do. `{name}` stands for a named group of the match.")] = ""
    outcome: Annotated[tuple[Failure, ...], doc("The failures that this rule is for.")] = ("failed", "error")


class Rules(Value, frozen=True):
    rules: Annotated[tuple[Rule, ...], doc("The first that matches decides.")] = ()
