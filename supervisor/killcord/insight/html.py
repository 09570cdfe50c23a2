"""The pages of `report --html` and `dashboard`. They are rendered here, so a report has no script at all."""

import base64
import hashlib
from decimal import Decimal
from functools import cache
from importlib.resources import files

import jinja2
from markupsafe import Markup

from killcord.insight import charts, report_text, status_text, terminal
from killcord.messages import report_lines
from killcord.text import plain
from killcord.units import moment, span


@cache
def _asset(name: str) -> Markup:
    return Markup((files(__package__) / "pages" / name).read_text("utf-8"))


def policy(*, live: bool) -> str:
    """A Content-Security-Policy that allows our own style and script, by their hashes, and nothing else."""

    def only(name: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(_asset(name).encode()).digest()).decode()}'"

    fixed = f"default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; style-src {only('style.css')}"
    return fixed + (f"; script-src {only('live.js')}; connect-src 'self'" if live else "")


def _printable(value: object) -> object:
    """Escaping keeps markup out. This keeps out control codes and direction marks too."""
    return plain(value) if type(value) is str else value


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "number": "{:,.0f}".format,
        "percent": terminal.percent,
        "money": lambda usd: terminal.money(Decimal(str(usd))),
        "span": span,
        "moment": moment,
        "clock": terminal.clock,
    }
    templates.globals |= {
        "charts": charts,
        "asset": _asset,
        "policy": policy,
        "amount": terminal.amount,
        "report_lines": report_lines,
        "report_text": report_text,
        "status_text": status_text,
    }
    return templates


def page(template: str, *, live: bool = False, **values: object) -> str:
    return _templates().get_template(f"{template}.html").render(live=live, **values)
