import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from cryptography import x509

from dkt.core.errors import InputError
from dkt.io.output import claim
from dkt.runtime import connect as preflight
from dkt.runtime.connect import check_workers
from dkt.runtime.tls import temporary_security
from tests.faults.hooks.late_files import Host


@pytest.fixture
def private(tmp_path):
    """A path that leads to a folder in this process alone, as a node's own disk would."""
    descriptor = os.open(tmp_path, os.O_RDONLY)
    os.dup2(descriptor, 900)
    yield Path("/dev/fd/900")
    os.close(descriptor)
    os.close(900)


def test_workers_must_see_the_inputs(tmp_path, private, client):
    check_workers(client, [tmp_path, tmp_path / "missing everywhere"], None)
    with pytest.raises(InputError, match=f"cannot read {private}"):
        check_workers(client, [tmp_path, private], None)


def test_workers_must_see_the_output(tmp_path, private, client):
    with claim(tmp_path / "run") as lock:
        check_workers(client, [], lock)
        with pytest.raises(InputError, match=f"output's folder, {private}"):
            check_workers(client, [], private / lock.name)


def test_workers_must_have_the_same_version(client, monkeypatch):
    monkeypatch.setattr(preflight.metadata, "version", lambda name: "99.0")
    with pytest.raises(InputError, match=r"has dkt \d.*, but this is dkt 99\.0"):
        check_workers(client, [], None)


def test_a_worker_that_sees_the_output_late_is_not_refused(tmp_path):
    with (host := Host(tmp_path, seconds=600)):
        assert not (tmp_path / ".run.lock").exists()
    with claim(tmp_path / "run") as lock, host:
        assert not lock.exists()
        assert preflight._inspector([], lock)() is None


def test_the_key_is_valid_for_a_worker_whose_clock_is_wrong():
    certificate = x509.load_pem_x509_certificate(temporary_security().tls_worker_cert.encode())
    day, now = timedelta(days=1), datetime.now(UTC)
    assert (
        certificate.not_valid_before_utc < now - day < now + day < certificate.not_valid_after_utc
    )
