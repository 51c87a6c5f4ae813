"""Make credentials for mutual TLS: an authority, and a certificate for each role.

A role's key is made either beside the authority, by `provision`, or on the role's own machine, by
`request`. In the second case only the request and the certificate travel, and both are public.
"""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from zo_fed.errors import InputError
from zo_fed.protocol.signed_keys import OWNER
from zo_fed.rpc.settings import MASTER_NAME

# As a Kubernetes Secret names them.
AUTHORITY, CERTIFICATE, KEY = "ca.crt", "tls.crt", "tls.key"
AUTHORITY_FOLDER, AUTHORITY_KEY, REQUEST = "authority", "ca.key", "request.csr"
# The roles besides "client-N".
MASTER, EVALUATOR = "master", "evaluator"
_PEM, _HASH = serialization.Encoding.PEM, hashes.SHA256()


@dataclass(frozen=True)
class _Authority:
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def new(cls, years: int) -> Self:
        key, name = _new_key(), _subject("zo-fed authority")
        end = datetime.now(UTC) + timedelta(days=365 * years)
        draft = _draft(name, name, key.public_key(), end)
        return cls(
            key, draft.add_extension(x509.BasicConstraints(True, None), True).sign(key, _HASH)
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        folder = folder / AUTHORITY_FOLDER if (folder / AUTHORITY_FOLDER).is_dir() else folder
        if not (folder / AUTHORITY_KEY).is_file():
            raise InputError(
                f"{folder} has no {AUTHORITY_KEY}; name the folder of `zo-fed provision`"
            )
        try:
            key = serialization.load_pem_private_key((folder / AUTHORITY_KEY).read_bytes(), None)
            certificate = x509.load_pem_x509_certificate((folder / AUTHORITY).read_bytes())
            if (
                isinstance(key, ec.EllipticCurvePrivateKey)
                and key.public_key() == certificate.public_key()
            ):
                return cls(key, certificate)
        except (ValueError, TypeError):
            pass
        raise InputError(f"the files in {folder} are damaged or mismatched")

    def certify(self, name: str, key: ec.EllipticCurvePublicKey) -> dict[str, bytes]:
        own = self.certificate
        # Only a master's certificate has the name that participants look for.
        host = MASTER_NAME if name in (MASTER, OWNER) else f"{name}.invalid"
        draft = (
            _draft(own.subject, _subject(name), key, own.not_valid_after_utc)
            .add_extension(x509.BasicConstraints(False, None), critical=True)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        )
        signed = draft.sign(self.key, _HASH)
        return {AUTHORITY: own.public_bytes(_PEM), CERTIFICATE: signed.public_bytes(_PEM)}


def provision(folder: Path, names: Iterable[str], years: int = 5) -> None:
    """Write a folder for the authority and for each name within `folder`: all of them, or none."""
    authority = _Authority.new(years)
    with _new_folder(folder) as partial:
        own = {AUTHORITY: authority.certificate.public_bytes(_PEM)}
        _write(partial / AUTHORITY_FOLDER, own | {AUTHORITY_KEY: _as_pem(authority.key)})
        for name in names:
            key = _new_key()
            _write(partial / name, authority.certify(name, key.public_key()) | {KEY: _as_pem(key)})


def request(folder: Path) -> str:
    """Write a new key, and a request to have it signed. Returns the key's fingerprint."""
    key = _new_key()
    asked = x509.CertificateSigningRequestBuilder(_subject("zo-fed site")).sign(key, _HASH)
    with _new_folder(folder) as partial:
        _write(partial, {KEY: _as_pem(key), REQUEST: asked.public_bytes(_PEM)})
    return _fingerprint(key.public_key())


def sign(keys: Path, file: Path, name: str) -> str:
    """Write the certificate beside the request, of which only the key is used."""
    authority = _Authority.read(keys)
    try:
        asked = x509.load_pem_x509_csr(file.read_bytes())
        key = asked.public_key()
        if not (asked.is_signature_valid and isinstance(key, ec.EllipticCurvePublicKey)):
            raise ValueError
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise InputError(f"{file} is not a request from `zo-fed request`") from None
    if (file.parent / CERTIFICATE).exists():
        raise InputError(f"{file.parent} already has a {CERTIFICATE}; give each request a folder")
    _write(file.parent, authority.certify(name, key))
    return _fingerprint(key)


@contextmanager
def _new_folder(folder: Path) -> Iterator[Path]:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists; choose a new or empty folder")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as partial:
            yield Path(partial)
            Path(partial).replace(folder)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from None


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    folder.mkdir(0o700, exist_ok=True)
    for name, content in files.items():
        (path := folder / name).touch(0o600)
        path.write_bytes(content)


def _draft(
    issuer: x509.Name, subject: x509.Name, key: ec.EllipticCurvePublicKey, end: datetime
) -> x509.CertificateBuilder:
    start = datetime.now(UTC) - timedelta(days=1)  # for clocks that are behind
    return x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number(), start, end)


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _as_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    return x509.SubjectKeyIdentifier.from_public_key(key).digest.hex(" ", 4)


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
