"""A client signs its key for masks with its TLS key, so that the master cannot swap it."""

from dataclasses import dataclass

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from zo_fed.errors import InputError
from zo_fed.protocol import SignedKey

# The name of the one user of a local run, who plays every role.
OWNER = "owner"
_SIGNATURE = ec.ECDSA(hashes.SHA256())


@dataclass(frozen=True, repr=False)
class Credentials:
    """As PEM."""

    authority: bytes
    key: bytes
    certificate: bytes
    name: str  # in the certificate


def name_in(certificate: x509.Certificate) -> str:
    [name] = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return str(name.value)


def sign_key(own: Credentials, run: int, client_id: int, key: bytes) -> SignedKey:
    signer = serialization.load_pem_private_key(own.key, None)
    if not isinstance(signer, ec.EllipticCurvePrivateKey):
        raise InputError("--secure-aggregation needs --credentials with an elliptic-curve key")
    certificate = x509.load_pem_x509_certificate(own.certificate)
    return SignedKey(
        client_id=client_id,
        key=key,
        signature=signer.sign(_statement(run, client_id, key), _SIGNATURE),
        certificate=certificate.public_bytes(serialization.Encoding.DER),
    )


def is_authentic(signed: SignedKey, own: Credentials, run: int) -> bool:
    """Whether that very client of this federation signed it, for this run."""
    try:
        certificate = x509.load_der_x509_certificate(signed.certificate)
        certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(own.authority))
        if not isinstance(signer := certificate.public_key(), ec.EllipticCurvePublicKey):
            return False
        signer.verify(signed.signature, _statement(run, signed.client_id, signed.key), _SIGNATURE)
        return name_in(certificate) in (f"client-{signed.client_id}", OWNER)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
        return False


def _statement(run: int, client_id: int, key: bytes) -> bytes:
    return f"zo-fed key for masks, run {run}, client {client_id}: ".encode() + key
