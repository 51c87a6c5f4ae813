"""Pairwise masks that cancel in a cohort's sum (Bonawitz et al., arXiv:1611.04482).

Each pair of clients agrees on a secret. From it both derive the same random vector, which the one
with the lower id adds and the other subtracts, modulo 2^64.
"""

import hashlib
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from zo_fed.errors import RunError

Words = NDArray[np.uint64]


class Masks:
    """One client's. A `context` must never be used twice, or two masked vectors would subtract."""

    def __init__(self, client_id: int) -> None:
        self._id, self._key = client_id, X25519PrivateKey.generate()
        self.public_key = self._key.public_key().public_bytes_raw()
        self._secret = lru_cache(2**12)(self._agree)

    def masked(self, words: Words, others: Mapping[int, bytes], context: bytes) -> Words:
        """`others` are the public keys of the cohort's other clients, by id."""
        total, zeros, digest = words.copy(), bytes(words.nbytes), hashlib.sha256(context).digest()
        for other, public_key in others.items():
            secret = self._secret(other, public_key)
            key = hashlib.blake2b(digest, digest_size=32, key=secret).digest()
            stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(zeros)
            if self._id < other:
                total += np.frombuffer(stream, "<u8")
            else:
                total -= np.frombuffer(stream, "<u8")
        return total

    def _agree(self, other: int, public_key: bytes) -> bytes:
        try:
            shared = self._key.exchange(X25519PublicKey.from_public_bytes(public_key))
        except ValueError:
            raise RunError(f"client {other} has signed a key that cannot be used") from None
        pair = f"zo-fed masks {min(self._id, other)} {max(self._id, other)}".encode()
        return HKDF(hashes.SHA256(), 32, None, pair).derive(shared)
