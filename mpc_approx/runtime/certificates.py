"""Each party makes its own key and certificate. The cluster file lists the certificates, so no authority is needed."""

from __future__ import annotations

import datetime
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from mpc_approx.errors import UsageError
from mpc_approx.runtime.cluster import ROLES, Cluster
from mpc_approx.support import files


def create(name: str, folder: files.PathLike = ".", days: int = 365) -> tuple[Path, Path]:
    """Writes `name.crt`, to hand to the other parties, and `name.key`, to keep."""
    certificate_path, key_path = Path(folder, f"{name}.crt"), Path(folder, f"{name}.key")
    if certificate_path.exists() or key_path.exists():
        raise UsageError(f"{certificate_path} or {key_path} exists already. Move it away, or choose another folder.")
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    start, end = now - datetime.timedelta(days=1), now + datetime.timedelta(days=days)
    draft = x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), start, end)
    certificate = draft.add_extension(x509.BasicConstraints(ca=False, path_length=None), True).sign(
        key, hashes.SHA256()
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    files.write_text(key_path, secret.decode(), private=True)
    files.write_text(certificate_path, certificate.public_bytes(pem).decode())
    return certificate_path, key_path


class Credentials:
    """What one party of a cluster needs for mutual TLS.

    Attributes:
      listed: each other party's certificate, by role, in DER form.
      server, client: contexts that show this party's certificate, and trust only the listed ones.
    """

    def __init__(self, cluster: Cluster, role: str, key: str) -> None:
        if not key:
            raise UsageError(f"The cluster uses TLS, so the {role} needs its private key. Pass --key {role}.key.")
        own = cluster.party(role).certificate
        _require_pair(own, key)
        self.listed = {
            other: _read(cluster.party(other).certificate).public_bytes(serialization.Encoding.DER)
            for other in ROLES
            if other != role
        }
        self.server, self.client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.server.num_tickets = 0  # No session is resumed, so every connection shows its certificate.
        for context in self.server, self.client:
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            # A party is known by its very certificate, whatever names it holds and whoever signed it.
            context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            context.load_verify_locations(cadata=b"".join(self.listed.values()))
            try:
                context.load_cert_chain(own, key)
            except ssl.SSLError as error:
                remedy = "Make a new pair with `mpc-approx certificate`."
                raise UsageError(f"TLS cannot use {own} and {key}: {error.reason}. {remedy}") from None


def _read(path: str) -> x509.Certificate:
    text = files.read_text(path)
    try:
        return x509.load_pem_x509_certificate(text.encode())
    except ValueError:
        raise UsageError(f"{path} is not a PEM certificate. Make one with `mpc-approx certificate`.") from None


def _require_pair(certificate: str, key: str) -> None:
    text = files.read_text(key)
    try:
        public = serialization.load_pem_private_key(text.encode(), None).public_key()
    except (ValueError, TypeError):
        raise UsageError(f"{key} is not an unencrypted PEM key. Make one with `mpc-approx certificate`.") from None
    if public != _read(certificate).public_key():
        raise UsageError(f"The key {key} does not belong to {certificate}. Pass this party's own key.")
