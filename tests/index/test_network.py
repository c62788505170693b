"""Settings that work for pip: proxies, certificates, and logins across ports, redirects and flavours."""

import shutil
import ssl
import subprocess
from pathlib import Path

import pytest

from gpulock.base.errors import UsageError
from gpulock.compat.distributions import IndexUnreachable
from gpulock.index.http.addresses import index_remote, proxy_for
from gpulock.index.http.transport import retry_after
from tests.support.packages import Release

PROXY = "http://proxy.example.org:3128"


@pytest.mark.parametrize(
    ("no_proxy", "url", "direct"),
    [
        ("127.0.0.0/8", "http://127.0.0.1:81/", True),
        ("10.0.0.0/8,[::1],fd00::/8", "http://127.0.0.1/", False),
        ("fe80::/10, 10.1.2.3/8", "https://10.9.9.9/", True),
        ("fd00::/8", "http://[fd00::7]:81/", True),
        ("[::1]", "http://[::1]/", True),
        ("::1", "http://[::1]:81/", True),
        (".example.org", "https://wheels.example.org/", True),
        ("EXAMPLE.org", "https://example.org/", True),
        ("example.org", "https://badexample.org/", False),
        ("example.org:81", "http://example.org:81/", True),
        ("example.org:81", "http://example.org:82/", False),
        ("localhost,*", "http://example.org/", True),
        ("<local>,,http://[,a b", "http://example.org/", False),
    ],
)
def test_no_proxy(monkeypatch, no_proxy, url, direct):
    monkeypatch.setenv("ALL_PROXY", PROXY)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_for(url, pips=False) == (None if direct else PROXY)


def test_a_proxy_that_is_not_used_need_not_be_usable(index, serve, connect, monkeypatch):
    (proxy := serve()).add(Release("a", "1"))
    monkeypatch.setenv("all_proxy", "socks://127.0.0.1:1")
    monkeypatch.setenv("https_proxy", "http://[")
    monkeypatch.setenv("http_proxy", proxy.origin.removeprefix("http://"))
    monkeypatch.setenv("no_proxy", "[::1],fd00::/8")
    assert connect().files("default", "a")
    monkeypatch.delenv("http_proxy")
    monkeypatch.setenv("no_proxy", "127.0.0.0/8")
    assert not connect().files("default", "a")


def test_pips_proxy_comes_with_its_index(index, serve, connect, monkeypatch, tmp_path):
    (proxy := serve()).add(Release("a", "1"))
    (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {index.url}\nproxy = {proxy.origin}\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    assert not connect().files("default", "a")
    monkeypatch.delenv("GPULOCK_INDEX_URL")
    assert connect().files("default", "a")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_pips_certificates_are_used(serve, connect, tmp_path, monkeypatch):
    key, certificate, both = (tmp_path / name for name in ("key.pem", "certificate.pem", "both.pem"))
    command = "openssl req -x509 -nodes -newkey ed25519 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    both.write_text(key.read_text() + certificate.read_text())
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    tls.load_cert_chain(both)
    tls.verify_mode = ssl.CERT_REQUIRED
    (server := serve(tls=tls)).add(Release("a", "1"))
    monkeypatch.setenv("PIP_CLIENT_CERT", str(both))
    for variable in ("PIP_CERT", "REQUESTS_CA_BUNDLE"):
        monkeypatch.setenv(variable, str(certificate))
        assert connect({"lab": server.url}).files("lab", "a")
        monkeypatch.delenv(variable)
    for variable in ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "PIP_CERT"):  # one bundle, in every tool's setting
        monkeypatch.setenv(variable, str(certificate))
    assert connect({"lab": server.url}).files("lab", "a")
    for variable in ("SSL_CERT_FILE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(variable)
    monkeypatch.setenv("PIP_CERT", str(key))
    with pytest.raises(UsageError, match="pip's `cert` names"):
        connect({"lab": server.url}).files("lab", "a")


@pytest.mark.parametrize(
    ("address", "url", "signed"),
    [
        ("https://me:x@Example.org:443/simple", "https://example.org/a.whl", True),
        ("https://me:x@example.org/simple", "https://example.org:443?file=a", True),
        ("http://me:x@example.org:80/simple", "https://example.org/a.whl", True),
        ("https://me:x@example.org/simple", "http://example.org/a.whl", False),
        ("https://me:x@example.org/simple", "https://example.org:8443/a.whl", False),
        ("https://me:x@example.org/simple", "https://example.org.example.net/a.whl", False),
    ],
)
def test_credentials_go_by_the_origin_however_it_is_spelled(address, url, signed):
    assert bool(index_remote("lab", address, Path()).login(url)) == signed


def test_netrc_serves_the_host_of_a_redirect(index, serve, connect, monkeypatch, tmp_path):
    (store := serve(auth=("me", "x"))).add(Release("a", "1"))
    index.fail(status=302, headers={"Location": f"http://localhost:{store.port}/simple/a/"})
    (tmp_path / "netrc").write_text("machine localhost login me password x\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert connect().files("default", "a")
    assert "authorization" not in index.requests[0].headers


@pytest.mark.parametrize("source", ["url", "GPULOCK_INDEX_PYTORCH_", "GPULOCK_INDEX_PYTORCH_CU126_"])
def test_a_flavour_shares_its_mirrors_login(serve, connect, monkeypatch, source):
    mirror, other = serve(vendor=True, auth=("me", "x")), serve(vendor=True)
    mirror.add(Release("torch", "2+cu126"), flavour="cu126")
    addresses = {"pytorch": mirror.url, "pytorch-cu126": mirror.flavour_url("cu126"), "pytorch-own": other.url}
    with pytest.raises(IndexUnreachable, match="401") as refused:
        connect(addresses).files("pytorch-cu126", "torch")
    assert "GPULOCK_INDEX_PYTORCH_USERNAME" in refused.value.hints[0]
    if source == "url":
        addresses["pytorch"] = mirror.url_with("me", "x")
    else:
        monkeypatch.setenv(f"{source}USERNAME", "me")
        monkeypatch.setenv(f"{source}PASSWORD", "x")
    client = connect(addresses)
    assert client.files("pytorch-cu126", "torch")
    other.add(Release("torch", "1"))
    client.files("pytorch-own", "torch")
    assert "authorization" not in other.requests[0].headers


@pytest.mark.parametrize(
    ("after", "seconds"),
    [
        ("7", 7),
        ("9" * 5000, 60),
        ("Fri, 01 Jan 2021 00:00:09 GMT", 9),
        ("Sat, 01 Jan 2022 00:00:00 GMT", 60),
        ("Wed, 01 Jan 2020 00:00:00 GMT", 0),
        ("soon", 0),
    ],
)
def test_retry_after(after, seconds):
    assert retry_after({"retry-after": after, "date": "Fri, 01 Jan 2021 00:00:00 GMT"}) == seconds
