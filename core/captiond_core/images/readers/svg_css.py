"""Replacement of the CSS functions that resvg does not support and would render as black."""

import re

from lxml import etree

_MAX_NESTING_DEPTH = 8
_PARENTHESES = r"\((?:[^()]|\([^()]*\))*\)"
_ARGUMENT = rf"(?:[^(),]|{_PARENTHESES})*"
_DEFINITION = re.compile(r"(?<![\w-])(--[\w-]+)\s*:([^;{}!]+)(?=[;}!]|\Z)")
_VARIABLE = re.compile(rf"var\(\s*(--[\w-]+)\s*(?:,((?:[^()]|{_PARENTHESES})*))?\)")
_LIGHT_DARK = re.compile(rf"light-dark\(({_ARGUMENT}),{_ARGUMENT}\)")
_NUMBER = r"(-?\d*\.?\d+)"
_COLOR = re.compile(
    rf"color\(\s*(?:display-p3|srgb)\s+{_NUMBER}\s+{_NUMBER}\s+{_NUMBER}\s*(?:/\s*{_NUMBER}\s*)?\)"
)


def replace_css_functions(root: etree._Element) -> None:
    """Replace `var()`, `light-dark()` and `color()` in all attributes and style sheets."""
    style_sheets = list(root.iter("{*}style"))
    inline_styles = [element.get("style", "") for element in root.iter(etree.Element)]
    variables: dict[str, str] = {}
    for css in [sheet.text or "" for sheet in style_sheets] + inline_styles:
        for name, value in _DEFINITION.findall(css):
            variables.setdefault(name, value)  # a later definition is usually a dark theme
    for sheet in style_sheets:
        sheet.text = _replace_functions(sheet.text or "", variables)
    for element in root.iter(etree.Element):
        for name, value in element.items():
            # `_parse_svg` has already validated each href, so it must not change.
            if "(" in value and not name.endswith("href"):
                element.set(name, _replace_functions(value, variables))


def _replace_functions(css: str, variables: dict[str, str]) -> str:
    for _ in range(_MAX_NESTING_DEPTH):
        previous_css = css
        css = _VARIABLE.sub(
            lambda match: variables.get(match[1], match[2] or match[0]).strip(), css
        )
        css = _LIGHT_DARK.sub(lambda match: match[1].strip(), css)
        if css == previous_css:
            break
    return _COLOR.sub(_format_rgba, css)


def _format_rgba(match: re.Match[str]) -> str:
    """Display P3 components are read as sRGB, which loses only some saturation."""
    red, green, blue = (round(255 * float(component)) for component in match.groups()[:3])
    return f"rgba({red},{green},{blue},{match[4] or 1})"
