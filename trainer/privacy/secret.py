"""The run's secret key, and the ChaCha20 streams that all sampling and noise come from.

Guarantee: without the key, no stream can be told from random bits, and streams with different labels are
independent. With the key, every stream can be computed again, which is how a resume replays a run.
"""

import hashlib
import secrets
from dataclasses import dataclass, field

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

KEY_BYTES = 32

Label = str | int | bytes


class Stream:
    """The ChaCha20 keystream of one key, with a zero nonce, read as 64-bit words."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()

    def words(self, count: int) -> np.ndarray:
        """Returns the next `count` uniform 64-bit integers."""
        return np.frombuffer(self._cipher.update(bytes(8 * count)), "<u8")


@dataclass(frozen=True)
class Secret:
    """256 bits from which each purpose, step, user and parameter gets a key of its own."""

    key: bytes = field(repr=False)

    def __post_init__(self) -> None:
        if len(self.key) != KEY_BYTES:
            raise ValueError(f"a key has {KEY_BYTES} bytes")

    @classmethod
    def fresh(cls) -> "Secret":
        """Returns a new key from the operating system."""
        return cls(secrets.token_bytes(KEY_BYTES))

    @classmethod
    def from_seed(cls, seed: int) -> "Secret":
        """Returns a key that anyone can compute from the seed. What it drives has no guarantee."""
        return cls(hashlib.sha256(f"usertune seed {seed}".encode()).digest())

    def subkey(self, purpose: str, *labels: Label) -> bytes:
        """Returns the key for one purpose and its labels, such as a step and a parameter's name."""
        digest = hashlib.blake2b(key=self.key, digest_size=KEY_BYTES)
        for label in (purpose, *labels):
            encoded = label if isinstance(label, bytes) else str(label).encode()
            # The length keeps ("ab", "c") apart from ("a", "bc").
            digest.update(len(encoded).to_bytes(4, "little") + encoded)
        return digest.digest()

    def stream(self, purpose: str, *labels: Label) -> Stream:
        """Returns the random stream for one purpose and its labels, from its start."""
        return Stream(self.subkey(purpose, *labels))
