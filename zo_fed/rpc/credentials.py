"""Find the credentials that a role connects with, and read who is at the other end."""

import os
import re
import ssl
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from zo_fed.config.section import state_folder
from zo_fed.errors import InputError
from zo_fed.master.peer import Identity
from zo_fed.protocol.signed_keys import OWNER, Credentials, name_in
from zo_fed.rpc.options import ConnectionOptions
from zo_fed.rpc.provision import AUTHORITY, CERTIFICATE, EVALUATOR, KEY, MASTER, REQUEST, provision
from zo_fed.rpc.settings import is_loopback

# In the master's folder: the names that it refuses, one a line.
REVOKED = "revoked.txt"


def find_credentials(local: ConnectionOptions, name: str) -> Credentials | None:
    """None means plaintext. `name` picks one's own folder if --credentials holds everyone's."""
    if local.insecure:
        if local.credentials:
            raise InputError("--insecure and --credentials contradict each other")
        return None
    if folder := local.credentials:
        return _read(_own_folder(folder, name))
    if not is_loopback(local.rpc_master_addr):
        raise InputError(
            f"--rpc_master_addr={local.rpc_master_addr} is not a loopback address. Run `zo-fed "
            "provision DIR` and give each role its folder with --credentials; or, for plaintext "
            "that anyone on the network can join and read, add --insecure to every role"
        )
    return _read(_users_own())


def identify(name: str) -> Identity | None:
    """What a certificate's name allows, or None if it may not take part."""
    if client := re.fullmatch(r"client-([0-9]{1,9})", name):
        return Identity(client=int(client[1]), name=f"client-{int(client[1])}")
    if re.fullmatch(rf"{EVALUATOR}(-[0-9]{{1,9}})?", name):  # a number tells a successor apart
        return Identity(evaluator=True, name=name)
    return Identity(name=name) if name == OWNER else None


def revoke(folder: Path, name: str) -> Path:
    """Add a name to the list in the master's credentials. Returns that list's file."""
    folder = _own_folder(folder, MASTER)
    if (own := _read(folder).name) != MASTER:
        raise InputError(f"{folder} is for {own}; name the folder that the master runs with")
    with (folder / REVOKED).open("a") as file:
        file.write(f"\n{name}\n")
    return folder / REVOKED


def revoked(folder: Path) -> list[Identity]:
    file = _own_folder(folder, MASTER) / REVOKED
    names = file.read_text("utf-8-sig", "replace").lower().split() if file.exists() else []
    if unknown := [name for name in names if name == OWNER or not identify(name)]:
        raise InputError(f"{file}: {unknown[0]!a} is not a name such as client-1")
    return list(filter(None, map(identify, names)))


def _own_folder(folder: Path, name: str) -> Path:
    return folder / name if os.path.isdir(folder / name) else folder


def _users_own() -> Path:
    """Credentials that this user alone can read, made on first use."""
    folder = state_folder() / "credentials"
    try:
        provision(folder, [OWNER], years=100)
    except (InputError, OSError) as error:
        if not os.path.isdir(folder / OWNER):
            raise InputError(f"{error}; set XDG_STATE_HOME to a folder of your own") from None
    found = folder.stat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise InputError(f"other users can reach the keys in {folder}; delete it to get new ones")
    return folder / OWNER


def _read(folder: Path) -> Credentials:
    if os.access(folder / REQUEST, os.F_OK) and not (folder / CERTIFICATE).exists():
        raise InputError(
            f"--credentials: {folder} is not signed yet. Send its {REQUEST} to be signed with "
            f"`zo-fed sign`, and put the {CERTIFICATE} and {AUTHORITY} that come back into it"
        )
    try:
        authority, key, certificate = (
            (folder / file).read_bytes() for file in (AUTHORITY, KEY, CERTIFICATE)
        )
        # gRPC would report any of these faults as a failure to connect or to listen.
        context = ssl.create_default_context(cafile=folder / AUTHORITY)
        context.load_cert_chain(folder / CERTIFICATE, folder / KEY, password="")
        parsed = x509.load_pem_x509_certificate(certificate)
        name = name_in(parsed)
    except (ssl.SSLError, ValueError):
        raise InputError(
            f"--credentials: the files in {folder} are damaged or mismatched"
        ) from None
    except OSError as error:
        raise InputError(
            f"--credentials: cannot read {error.filename}: {error.strerror}; name one role's "
            f"folder from `zo-fed provision`, such as DIR/{MASTER} or DIR/client-0"
        ) from None
    if parsed.not_valid_after_utc < datetime.now(UTC):
        raise InputError(f"--credentials: {folder} has expired; run `zo-fed provision` again")
    return Credentials(authority, key, certificate, name)
