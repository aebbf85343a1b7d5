"""Addresses as they may be shown or stored: without the password or the query, which may hold a key."""

import re

# One slash is enough, since a `Path` made from an address has lost the other.
_SCHEME = r"[A-Za-z][\w+.-]+:/{1,2}"
# The second form is a password with an unescaped / ? or #. It is no valid address, and so gets reported.
_LOGIN = re.compile(rf"({_SCHEME})(?:[^/?#]*@|[^/?#:\[]+:(?!\d*(?:[/?#:]|$)).*@)")
_IN_TEXT = re.compile(rf"\b{_SCHEME}\S*[^\s'\".,:;)]")


def is_address(name: str) -> bool:
    return re.match(_SCHEME, name) is not None


def public_name(name: str) -> str:
    """An address without its login, query and fragment; any other name as it is."""
    return re.split("[?#]", _LOGIN.sub(r"\1", name))[0] if re.search(_SCHEME, name) else name


def without_secrets(text: str) -> str:
    """`text`, with the public name of each address in it."""
    return _IN_TEXT.sub(lambda address: public_name(address[0]), text)
