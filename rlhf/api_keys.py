"""Decides which server gets an API key from the environment."""

import ipaddress
import os
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from rlhf.errors import InputError
from rlhf.redaction import remember_secret


@dataclass(frozen=True)
class ApiKey:
    variable: str
    value: str = field(default="", repr=False)  # empty if none is sent
    withheld: str = ""  # why the variable's key is not sent, and what to do

    @property
    def advice(self) -> str:
        """What to tell the user if the server rejects the request."""
        return self.withheld or f"Put a valid key in ${self.variable}"


def named_key(variable: str, user: str) -> ApiKey:
    """Reads a key from a variable that the user named for this server, so it is always sent."""
    if not (value := _read(variable)):
        raise InputError(f"{user} takes its key from ${variable}, which is not set. Export it.")
    return ApiKey(variable, value)


def default_key(variable: str, address: str, is_only_host: bool, setting: str) -> ApiKey:
    """Reads a key from a default variable. It is sent only if there is one host, and over HTTPS or loopback."""
    if not (value := _read(variable)):
        return ApiKey(variable)
    if is_only_host and (urlsplit(address).scheme == "https" or is_loopback(address)):
        return ApiKey(variable, value)
    cause = "plain http would expose it" if is_only_host else "it may be meant for another host"
    advice = f"${variable} is not sent to {address}, since {cause}. To send it there, set `{setting}: {variable}`"
    return ApiKey(variable, withheld=advice)


def is_loopback(address: str) -> bool:
    host = urlsplit(address).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _read(variable: str) -> str:
    remember_secret(value := os.environ.get(variable, "").strip())
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"${variable} holds characters that no key has. Export it again.")
    return value
