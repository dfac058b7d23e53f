"""The `pgp` section of a source or of a file sink."""

from typing import Self

from pydantic import SecretStr, model_validator

from ismstream.config.stores import LocalFile
from ismstream.config.values import Section


class Pgp(Section):
    """The keys with which files are decrypted and verified, or encrypted and signed."""

    secret_key: LocalFile | None = None
    """The file of your own key. It decrypts a source's files and signs a sink's."""
    passphrase: SecretStr | None = None
    """Unlocks `secret_key`."""
    public_key: LocalFile | None = None
    """The file of the partner's keys. One of them must have signed a source's file, and all can read a sink's."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not (self.secret_key or self.public_key):
            raise ValueError("give secret_key, public_key or both")
        if self.passphrase and not self.secret_key:
            raise ValueError("passphrase has no effect without secret_key")
        return self
