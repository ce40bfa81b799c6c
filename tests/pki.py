"""A certificate authority for tests."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta
from itertools import count

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

PEM = serialization.Encoding.PEM


class Authority:
    """All its certificates share one key. It is RSA, which dcmtk's cipher suites need."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._numbers = folder, count()
        self._key = rsa.generate_private_key(65537, 2048)
        self._name = x509.Name.from_rfc4514_string(f"CN={folder.name} authority")
        self.key_file = folder / "key.pem"
        self.key_file.write_bytes(
            self._key.private_bytes(
                PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
        )
        self.ca_file = self._signed(self._name, x509.BasicConstraints(True, None), 365)

    def issue(self, name="127.0.0.1", days=365):
        """A `tls` section that trusts this authority. With negative `days`, it has expired."""
        try:
            alternative = x509.IPAddress(ipaddress.ip_address(name))
        except ValueError:
            alternative = x509.DNSName(name)
        subject = x509.Name.from_rfc4514_string(f"CN={name}")
        file = self._signed(subject, x509.SubjectAlternativeName([alternative]), days)
        return {"ca_file": self.ca_file, "certificate_file": file, "key_file": self.key_file}

    def server_context(self, name="127.0.0.1", days=365):
        """It demands a client certificate."""
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.ca_file)
        context.load_cert_chain(self.issue(name, days)["certificate_file"], self.key_file)
        context.verify_mode = ssl.CERT_REQUIRED
        return context

    def _signed(self, subject, extension, days):
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            self._name,
            subject,
            self._key.public_key(),
            x509.random_serial_number(),
            now - timedelta(400),
            now + timedelta(days),
        )
        signed = builder.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        file = self._folder / f"{next(self._numbers)}.pem"
        file.write_bytes(signed.public_bytes(PEM))
        return file
