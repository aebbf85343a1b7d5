"""Experiment 2's page: each alpha's gains, and its outputs side by side as in Appendix J.1."""

from pathlib import Path
from typing import Any

import jinja2

from hetrlhf.files import atomic


def write_page(results: dict[str, Any], title: str, path: Path) -> None:
    loaders = [jinja2.PackageLoader(f"hetrlhf.{package}") for package in ("experiments", "analysis")]
    environment = jinja2.Environment(loader=jinja2.ChoiceLoader(loaders), autoescape=True)
    with atomic(path) as scratch:
        scratch.write_text(environment.get_template("outputs.html").render(results, title=title), "utf-8")
