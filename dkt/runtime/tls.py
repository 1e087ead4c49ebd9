"""The key with which the processes of one run know each other."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from distributed import Security

_VALID = timedelta(days=365)


def temporary_security() -> Security:
    """Like `Security.temporary`, whose certificate a host refuses if its clock is behind."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "dask-internal")])
    serial = x509.random_serial_number()
    draft = x509.CertificateBuilder(name, name, key.public_key(), serial)
    draft = draft.not_valid_before(now - _VALID).not_valid_after(now + _VALID)
    draft = draft.add_extension(x509.SubjectAlternativeName([x509.DNSName("dask-internal")]), False)
    texts = {
        "cert": draft.sign(key, SHA256()).public_bytes(Encoding.PEM).decode(),
        "key": key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
    }
    roles = "client", "scheduler", "worker"
    each = {f"tls_{role}_{kind}": text for role in roles for kind, text in texts.items()}
    return Security(require_encryption=True, tls_ca_file=texts["cert"], **each)
