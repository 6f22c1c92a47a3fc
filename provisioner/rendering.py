"""Read and fill the files in templates/."""

from functools import cache
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import jinja2


def template_path(name: str) -> Path:
    return Path(str(resources.files("provisioner.templates"))) / name


@cache
def _environment() -> "jinja2.Environment":
    import jinja2  # Slow to load, and not needed to find a file.

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(template_path("")),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render(template: str, /, **values: object) -> str:
    """Fill a template. Nothing is escaped: a template quotes each value for its own language."""
    return _environment().get_template(template).render(values)
