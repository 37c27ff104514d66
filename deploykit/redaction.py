"""Removes passwords and tokens from what deploykit prints or stores."""

import re
from typing import Any

_URL = re.compile(
    r"""
    (?P<scheme> \b[a-zA-Z][a-zA-Z+]{1,15}:// )
    (?: [^/\s:]+ : (?!\d+/) \S* @ | [^/\s]* @ )?    # a user and a password, which may hold a bare slash
    (?P<place> [^\s?#]* )
    (?: \? [^\s#]*? (?= \# | ['"`.,;:)]* (?:\s|$) ) )?    # the query, without the punctuation of a sentence around it
    """,
    re.VERBOSE,
)
_SECRET_KEY = re.compile(r"(\w+_)?(auth_token|access_token|password|secret|api_key)|(hf_)?token", re.IGNORECASE)


def without_secrets(value: Any) -> Any:
    """Returns a text, or plain data that holds texts, without any URL's credentials and query.

    An entry with a name such as `token` is left out of a mapping.
    """
    if isinstance(value, str):
        return _URL.sub(r"\g<scheme>\g<place>", value)
    if isinstance(value, dict):
        return {key: without_secrets(each) for key, each in value.items() if not _SECRET_KEY.fullmatch(str(key))}
    if isinstance(value, list | tuple):
        return [without_secrets(each) for each in value]
    return value
