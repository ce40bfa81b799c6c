"""Secrets and certificates."""

import os
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    model_validator,
)

from gateway.errors import UsageError
from gateway.settings.fields import File, Section, Url


class Secret(Section):
    secret_file: File | None = None
    secret_env: str | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.secret_file is None) == (self.secret_env is None):
            raise ValueError("give one of secret_file and secret_env")
        return self

    def secret(self) -> str:
        """Read at each use, so that a rotated file needs no restart."""
        if self.secret_file:
            return self.secret_file.read_text("utf-8").strip()
        if not (value := os.environ.get(self.secret_env or "")):
            raise UsageError(f"auth.secret_env: {self.secret_env} is not set")
        return value


class BearerAuth(Secret):
    kind: Literal["bearer"]


class BasicAuth(Secret):
    kind: Literal["basic"]
    user: str


class OAuth(Secret):
    kind: Literal["oauth"]
    client_id: str
    token_url: Url
    scope: str | None = None


class SmartAuth(Secret):
    """The secret is an RSA or P-384 private key in PEM."""

    kind: Literal["smart"]
    client_id: str
    key_id: str
    token_url: Url | None = None
    jwks_url: Url | None = None
    scope: str | None = None


Auth = Annotated[BearerAuth | BasicAuth | OAuth | SmartAuth, Field(discriminator="kind")]


class Tls(Section):
    ca_file: File | None = None
    certificate_file: File | None = None
    key_file: File | None = None

    @model_validator(mode="after")
    def _key_has_its_certificate(self) -> Self:
        if self.key_file and not self.certificate_file:
            raise ValueError("key_file needs certificate_file")
        return self
