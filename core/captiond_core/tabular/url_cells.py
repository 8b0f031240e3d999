"""Recognition and splitting of the URLs in a table cell."""

import re

from captiond_core.tabular.text import IMAGE_SUFFIX_PATTERN, JSON_DECODER

_URL_START = re.compile(
    rf"""([-*•]\s+|\d+[.)]\s+|[\[{{]\s*)?[<"'“]?"""
    rf"""(=(HYPERLINK|IMAGE)\("|!?\[[^]]*]\(|[^,;|\t/]*{IMAGE_SUFFIX_PATTERN} \()?[a-z]+://""",
    re.IGNORECASE,
)
_MISTYPED_URL = re.compile(
    rf"(//|www\.|[\w-]+(\.[\w-]+)+/|\w+:/|data:)\S|\S+{IMAGE_SUFFIX_PATTERN}$"
)
_IMAGE_PATH = re.compile(rf"[^?#]*{IMAGE_SUFFIX_PATTERN}(?:$|[?#])")
_URL_WRAPPER = re.compile(
    r"""=(?:HYPERLINK|IMAGE)\("([^"]*)".*|["'“<](.*?)["'”>],?|(?:[-*•]|\d+[.)])\s+(.*)""",
    re.IGNORECASE | re.DOTALL,
)
_NAMED_URL = re.compile(r"\((https?://[^\s)]+)\)(?=\s*(?:[,;|\n]|$))")  # Airtable and Markdown
# An array as Python, NumPy or PostgreSQL prints it.
_ARRAY_ELEMENT = re.compile(r""""([^"]*)"|'([^']*)'""")
_SEPARATOR_CHARACTER = r"[\s,;|\N{FULLWIDTH COMMA}\N{FULLWIDTH SEMICOLON}\N{IDEOGRAPHIC COMMA}]"
_SEPARATOR_RUN = rf"(?<!{_SEPARATOR_CHARACTER}){_SEPARATOR_CHARACTER}++"
_SEPARATOR = re.compile(rf"({_SEPARATOR_RUN})(?=https?://)", re.IGNORECASE)
_TRAILING_SEPARATOR = re.compile(rf"{_SEPARATOR_RUN}$")
_HOST = re.compile(r"https?://([^/?#]*)", re.IGNORECASE)


def is_url(cell: str) -> bool:
    return "://" in cell and _URL_START.match(cell) is not None


def is_url_like(cell: str) -> bool:
    """Return whether `cell` is a URL or a mistyped URL, which becomes a failed item."""
    return is_url(cell) or _MISTYPED_URL.match(cell) is not None


def is_image_url(cell: str) -> bool:
    return is_url(cell) and _IMAGE_PATH.match(split_urls(cell)[0]) is not None


def is_array(cell: str) -> bool:
    return cell[:1] + cell[-1:] in ("[]", "{}")


def split_urls(cell: str) -> list[str]:
    if not cell.startswith("http"):
        if is_array(cell):
            return _parse_array(cell) or [cell]
        if named_urls := _NAMED_URL.findall(cell):
            return named_urls
        if wrapper_match := _URL_WRAPPER.fullmatch(cell):
            cell = "".join(wrapper_match.groups("")).strip()
    if cell.count("://") < 2:
        # A trailing separator may be part of the URL, unless it follows an image suffix.
        url = cell.rstrip(",;| ")
        return [url if url != cell and _IMAGE_PATH.match(url) else cell]
    first_url, *separators_and_urls = _SEPARATOR.split(_TRAILING_SEPARATOR.sub("", cell))
    url_parts = [[first_url]]
    previous_text = first_url
    for separator, url in zip(separators_and_urls[::2], separators_and_urls[1::2], strict=True):
        if (
            len(separator) == 1
            and not separator.isspace()
            and _is_nested_url(url_parts[-1][0], previous_text, url)
        ):
            url_parts[-1] += [separator, url]
        else:
            url_parts.append([url])
        previous_text = url
    return ["".join(parts) for parts in url_parts]


def _parse_array(cell: str) -> list[str]:
    try:
        elements = JSON_DECODER.decode(cell)
    except (ValueError, RecursionError):
        elements = None
    if not isinstance(elements, list):
        elements = (
            list(map("".join, _ARRAY_ELEMENT.findall(cell))) or _SEPARATOR.split(cell[1:-1])[::2]
        )
    return [url for element in elements if element and (url := str(element).strip())]


def _is_nested_url(outer_url: str, previous_text: str, url: str) -> bool:
    """Return whether `url` continues a URL list in the last query parameter of `outer_url`.

    `previous_text` is the text just before the separator.
    """
    parameter = outer_url.partition("?")[2].rpartition("&")[2]
    nested_hosts = _HOST.findall(parameter)
    hosts = _HOST.findall(url)
    if not nested_hosts or len(hosts) > 1:  # with two hosts, `url` is another outer URL
        return False
    if hosts[0] == nested_hosts[-1]:
        return True
    return hosts[0] != _HOST.findall(outer_url)[0] and not re.search(
        f"{IMAGE_SUFFIX_PATTERN}$", previous_text
    )
