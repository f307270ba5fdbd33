"""Holds what the HTML pages share. Each is one file, which may use only its own style and script."""

import base64
import functools
import hashlib
from pathlib import Path
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from nightrig import __version__
from nightrig.report import text

_ASSETS = Path(__file__).parent / "assets"
_POLICY = "default-src 'none'; img-src data:; base-uri 'none'; form-action 'none'"


def environment() -> jinja2.Environment:
    """Returns a new environment for the templates. It escapes every value, and has the common filters."""
    made = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        # Compiling the templates takes longer than writing a usual run's reports.
        bytecode_cache=jinja2.FileSystemBytecodeCache(pattern=f"nightrig-{__version__}-%s.cache"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.readable(value) if type(value) is str else value,
    )
    for function in (text.label, text.headline, text.clip, text.ends, text.counted, text.tally, text.elapsed):
        made.filters[function.__name__] = function
    made.filters |= {"number": "{:,}".format, "segment": functools.partial(quote, safe="")}
    made.filters["decoded_id"] = text.decoded_id
    return made


def assets(*names: str) -> Markup:
    """Returns these style sheets or scripts as one text."""
    return Markup("".join((_ASSETS / name).read_text("utf-8") for name in names))


def policy(style: str, script: str) -> str:
    """Returns the Content-Security-Policy of a page that has exactly this style and this script."""
    return f"{_POLICY}; style-src {_hash(style)}; script-src {_hash(script)}"


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
