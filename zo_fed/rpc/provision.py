"""Make credentials for mutual TLS: one authority, and a certificate for each name."""

import tempfile
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from zo_fed.errors import InputError
from zo_fed.rpc.settings import MASTER_NAME

# As a Kubernetes Secret names them.
AUTHORITY, CERTIFICATE, KEY = "ca.crt", "tls.crt", "tls.key"
# Besides "client-N". The owner is the one user of a local run, in every role.
MASTER, EVALUATOR, OWNER = "master", "evaluator", "owner"
_PEM = serialization.Encoding.PEM


def provision(folder: Path, names: Iterable[str], years: int = 5) -> None:
    """Write a folder for each name within `folder`: all of them, or none.

    The authority's key is never written, so nobody can sign a further certificate.
    """
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists; provision into a new or empty folder")
    signer = ec.generate_private_key(ec.SECP256R1())
    issuer = _subject("zo-fed authority")
    now = datetime.now(UTC)

    def draft(subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        # From yesterday, for clocks that are behind.
        period = now - timedelta(days=1), now + timedelta(days=365 * years)
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), serial, *period)
        return builder.add_extension(x509.BasicConstraints(key is signer, None), critical=True)

    authority = draft(issuer, signer).sign(signer, hashes.SHA256()).public_bytes(_PEM)

    def files(name: str) -> dict[str, bytes]:
        key = ec.generate_private_key(ec.SECP256R1())
        # Only a master's certificate has the name that participants look for.
        host = MASTER_NAME if name in (MASTER, OWNER) else f"{name}.invalid"
        certificate = draft(_subject(name), key).add_extension(
            x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False
        )
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        return {
            AUTHORITY: authority,
            CERTIFICATE: certificate.sign(signer, hashes.SHA256()).public_bytes(_PEM),
            KEY: key.private_bytes(_PEM, *plain),
        }

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as partial:
            for name in names:
                Path(partial, name).mkdir(0o700)
                for file, content in files(name).items():
                    (path := Path(partial, name, file)).touch(0o600)
                    path.write_bytes(content)
            Path(partial).replace(folder)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from None


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
