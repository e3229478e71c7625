"""Pictures behind URLs and in files. Every host here is a server of the test's own, on loopback."""

import os
import shlex
import shutil
import ssl
import subprocess

import numpy as np
import pytest

from engine.frontend.media import fetching
from engine.frontend.media.parts import PictureError
from support.picture_hosts import PICTURE, hosting
from support.pictures import make_reader, pixels_of


@pytest.fixture
def allowed():
    with hosting("127.0.0.1") as host:
        yield host


@pytest.fixture
def other():
    with hosting("127.0.0.2") as host:
        yield host
        assert host.connections == 0


def fetched(url):
    return pixels_of(url, make_reader(allowed_media_domains=["127.0.0.1"]))


def test_nothing_is_fetched_or_read_by_default(other, tmp_path):
    PICTURE.save(tmp_path / "a.png")
    with pytest.raises(PictureError, match="set --allowed-media-domains"):
        pixels_of(f"{other.url}/picture")
    with pytest.raises(PictureError, match="set --allowed-local-media-path"):
        pixels_of((tmp_path / "a.png").as_uri())


@pytest.mark.parametrize("path", ["/picture?a=b#c", "/my café.png", "/my%20caf%C3%A9.png", "/to?/to?picture"])
def test_an_allowed_host(allowed, path):
    assert np.array_equal(fetched(allowed.url + path), PICTURE)


def test_other_hosts_are_never_reached(allowed, other, tmp_path):
    PICTURE.save(tmp_path / "a.png")
    reader = make_reader(allowed_media_domains=["127.0.0.1"], allowed_local_media_path=str(tmp_path))
    address = other.url.removeprefix("http://")
    for url in (f"{other.url}/picture", f"http://127.0.0.1@{address}/picture", f"{other.url}#@127.0.0.1"):
        with pytest.raises(PictureError, match=r"is at http://127\.0\.0\.2, which is not in"):
            pixels_of(url, reader)
    for target in (f"{other.url}/picture", f"//{address}/picture", (tmp_path / "a.png").as_uri()):
        with pytest.raises(PictureError, match=r"redirects to .*, which is not in"):
            pixels_of(f"{allowed.url}/to?{target}", reader)
    assert allowed.connections == 3


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/missing", "answered 404"),
        ("/loop", "redirects more than 5 times"),
        ("/endless", "more than the 33554432 bytes"),
        ("/other-protocol", r"\(BadStatusLine\)"),
        ("x/picture", "could not be fetched"),
    ],
)
def test_a_fetch_that_goes_wrong(allowed, path, expected):
    with pytest.raises(PictureError, match=expected):
        fetched(allowed.url + path)


@pytest.mark.parametrize("part", ["headers", "body"])
def test_a_trickle_ends_at_the_deadline(allowed, monkeypatch, part):
    monkeypatch.setattr(fetching, "FETCH_SECONDS", 0.3)
    with pytest.raises(PictureError, match=r"could not be fetched in 0\.3 s"):
        fetched(f"{allowed.url}/trickle?{part}")
    assert not allowed.outlasted


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_https_checks_the_certificate(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = shlex.split("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1")
    subprocess.run([*request, "-keyout", key, "-out", certificate], capture_output=True, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with hosting("127.0.0.1", tls) as host:
        with pytest.raises(PictureError, match="CERTIFICATE_VERIFY_FAILED"):
            fetched(f"{host.url}/picture")
        monkeypatch.setattr(fetching, "_tls", lambda: ssl.create_default_context(cafile=certificate))
        assert np.array_equal(fetched(f"{host.url}/picture"), PICTURE)
        monkeypatch.setattr(fetching, "FETCH_SECONDS", 0.3)
        with pytest.raises(PictureError, match=r"in 0\.3 s"):
            fetched(f"{host.url}/trickle?body")
        assert not host.outlasted


def test_files_stay_inside_their_folder(tmp_path):
    inside, outside = tmp_path / "media", tmp_path / "media-private"
    for folder in (inside, outside):
        folder.mkdir()
        PICTURE.save(folder / "my café.png")
    (tmp_path / "mount").symlink_to(inside)
    (inside / "near.png").symlink_to(inside / "my café.png")
    (inside / "far.png").symlink_to(outside / "my café.png")
    (inside / "door").symlink_to(outside)
    os.mkfifo(inside / "pipe")
    reader = make_reader(allowed_local_media_path=str(tmp_path / "mount"))
    for url in ((inside / "my café.png").as_uri(), f"file://{tmp_path}/mount/my café.png", f"file:{inside}/near.png"):
        assert np.array_equal(pixels_of(url, reader), PICTURE)
    refused = {
        "outside": ["far.png", "door/my café.png", "../media-private/my café.png", "%2e%2e/missing.png"],
        "not a regular file": ["pipe", "."],
        "cannot be read": ["missing.png", "a%00.png"],
    }
    for expected, names in refused.items():
        for name in names:
            with pytest.raises(PictureError, match=expected):
                pixels_of(f"file://{inside}/{name}", reader)


def test_a_link_that_appears_after_the_check(tmp_path, monkeypatch):
    (inside := tmp_path / "media").mkdir()
    PICTURE.save(tmp_path / "private.png")
    reader, resolve = make_reader(allowed_local_media_path=str(inside)), os.path.realpath

    def resolve_and_then_link(path):
        resolved = resolve(path)
        (inside / "a.png").symlink_to(tmp_path / "private.png")
        return resolved

    with monkeypatch.context() as patch, pytest.raises(PictureError, match="outside"):
        patch.setattr(os.path, "realpath", resolve_and_then_link)
        pixels_of((inside / "a.png").as_uri(), reader)
