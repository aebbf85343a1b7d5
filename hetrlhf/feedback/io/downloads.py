"""The file at an address, on this machine."""

import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import xxhash

from hetrlhf.addresses import public_name, without_secrets
from hetrlhf.errors import InputError
from hetrlhf.files import atomic, cache_folder, remove_abandoned

_ON_THE_HUB = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/\w+|[^/]+))?/(.+)")


@contextmanager
def downloaded(address: str, lasting: bool = False) -> Iterator[Path]:
    """A hub file stays in the hub's cache, and a `lasting` one, which never changes, in ours.

    Both then open offline. Any other is fetched afresh, into a private folder that goes after the block.
    """
    with tempfile.TemporaryDirectory(prefix="hetrlhf-") as folder:
        try:
            path = _from_hub(address) or (
                _kept(address) if lasting else _fetch(address, Path(folder, "table"))
            )
        except Exception as error:  # each protocol raises its own kinds
            said = str(error).strip().replace(address, public_name(address))  # a key may hold a space
            cause = without_secrets(said).partition("\n")[0].partition("?")[0]
            if isinstance(error, FileNotFoundError) and cause == public_name(address):
                cause = "there is no such file"
            raise InputError(f"{public_name(address)}: cannot be downloaded: {cause}") from None
        yield path


def _from_hub(address: str) -> Path | None:
    import huggingface_hub

    site = re.escape(huggingface_hub.constants.ENDPOINT)
    if page := re.fullmatch(rf"{site}/(datasets/[^/]+/[^/]+)/resolve/([^?]+).*", address):
        address = f"hf://{page[1]}@{page[2]}"
    if not (found := _ON_THE_HUB.fullmatch(address)):
        return None
    repository, revision, file = found.groups()
    return Path(
        huggingface_hub.hf_hub_download(
            repository,
            unquote(file) if page else file,
            repo_type="dataset",
            revision=revision and unquote(revision),
        )
    )


def _kept(address: str) -> Path:
    path = cache_folder() / "downloads" / xxhash.xxh3_128_hexdigest(public_name(address).encode())
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        remove_abandoned(path.parent)
        with atomic(path) as scratch:
            _fetch(address, scratch)
    return path


def _fetch(address: str, path: Path) -> Path:
    import fsspec

    options = {"client_kwargs": {"trust_env": True}} if address.startswith("http") else {}  # for proxies
    files, remote = fsspec.url_to_fs(address, **options)
    files.get_file(remote, str(path))
    path.chmod(0o600)
    return path


def _discreet(record: logging.LogRecord) -> bool:
    """fsspec logs each whole address at the debug level."""
    record.msg, record.args = without_secrets(record.getMessage()), ()
    return True


for _name in ("fsspec", "fsspec.http"):
    logging.getLogger(_name).addFilter(_discreet)
