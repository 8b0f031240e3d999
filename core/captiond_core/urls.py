"""Masking the credentials of URLs.

A URL parser cannot do this: it rejects, or misreads, a password with an unescaped `/` or `#`.
"""

import re
from typing import Any

_MASK = "***"
_QUALIFIED_HOST = r"(?: [\w-]+ (?:\.[\w-]+)+ | localhost | \[[\w:.]+\] | [\w-]+ (?=:\d) ) (?::\d+)?"
_PORT = r"(?: [1-5]?\d{1,4} | 6[0-5]\d{3} )"
_CREDENTIALS = re.compile(
    rf"""
    (?P<prefix>
        (?<!file): //
      | \b https?: [/\\]*+              # browsers accept any number of slashes
      | ^ (?://)? (?= [a-z][\w.-]*+ : [^\s/\\@]++ @ {_QUALIFIED_HOST} / )  # no scheme
    )
    (?:
        (?P<user> (?: [^\s:/?\#\[\\]*+ | [\w ]++ (?= :[^\s/@]++@ ) ) : )
        (?! {_PORT} (?: / | [^\w\s@]*+ (?:\s|$) ) )  # host:port
        (?P<password> .*? ) @
        # An `@` may also be part of the password or of the path. This one precedes the host.
        (?= {_QUALIFIED_HOST} (?:[/\s]|$) | [^\s@/]*+ / [^\s@]*+ (?:\s|$) | [^@\n]*+ (?:\n|$) )
      | [^\s:/?\#\\]+ @                 # a token as the user name
    )
    """,
    re.IGNORECASE | re.VERBOSE,
)


def mask_url_password(text: str) -> str:
    """Return `text` with the password of each URL in it, valid or not, replaced by `***`.

    A user name without a password is a token, and is masked instead.
    """
    if "@" not in text:
        return text
    return _CREDENTIALS.sub(_format_masked_credentials, text)


def mask_nested_url_passwords(value: Any) -> Any:
    """Apply `mask_url_password` to every string in a log record or an error report."""
    if isinstance(value, str):
        return mask_url_password(value)
    if isinstance(value, dict):
        return {key: mask_nested_url_passwords(element) for key, element in value.items()}
    if isinstance(value, (list, tuple)):
        return [mask_nested_url_passwords(element) for element in value]
    if isinstance(value, BaseException):
        return mask_url_password(repr(value))
    return value


def _format_masked_credentials(match: re.Match[str]) -> str:
    user = match["user"] if match["password"] else ""
    return f"{match['prefix']}{user}{_MASK}@"
