"""Fixtures. `scripts/test chart` puts the programs on PATH, and names kvrack's command."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from cluster import control_plane, isolate_network, run, running
from kubelet import kubelets

# It passes the example's probes, and leaves the socket to the clients that a test starts beside it.
VLLM = """#!/usr/bin/perl
use IO::Socket::INET;
$SIG{TERM} = sub { exit };
my $listener = IO::Socket::INET->new(LocalPort => 8000, Listen => 8);
while (my $client = $listener->accept) {
    1 while <$client> =~ /\\S/;
    print $client "HTTP/1.0 200 OK\\r\\n\\r\\n";
}
"""


@pytest.fixture(scope="session", autouse=True)
def home():
    """No program sees the user's own cluster, Helm settings or proxies."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("HELM_", "KUBE", "XDG_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("HOME", folder)
        patch.setenv("KUBECONFIG", f"{folder}/kubeconfig")
        isolate_network()
        # A kubelet's.
        os.umask(0o022)
        yield Path(folder)


@pytest.fixture(scope="session")
def api(home):
    with control_plane(home) as api:
        # Stand-ins for the Prometheus Operator's definitions. They take any field.
        for kind in ("PodMonitor", "PrometheusRule"):
            schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
            version = {"name": "v1", "served": True, "storage": True}
            spec = {
                "group": "monitoring.coreos.com",
                "names": {"kind": kind, "plural": f"{kind.lower()}s"},
                "scope": "Namespaced",
                "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
            }
            definition = {"metadata": {"name": f"{kind.lower()}s.{spec['group']}"}, "spec": spec}
            api("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", "POST", definition)
        yield api


@pytest.fixture(scope="session")
def image(home):
    programs = home / "programs"
    programs.mkdir()
    shutil.copy(os.environ["KVRACK_TEST_COMMAND"], programs / "kvrack")
    (programs / "vllm").write_text(VLLM)
    (programs / "vllm").chmod(0o755)
    return {"/opt/bin": programs}


@pytest.fixture
def kubelet(api, image):
    with tempfile.TemporaryDirectory() as folder, kubelets(api, Path(folder), image) as kubelet:
        yield kubelet


@pytest.fixture
def valkey(kubelet, tmp_path):
    """A Valkey at `cache.internal`. It gives the file with its password."""
    password, file = run("openssl", "rand", "-hex", "16").strip(), tmp_path / "valkey.password"
    file.write_text(password)
    kubelet.add_name("cache.internal")
    command = ["valkey-server", "--save", "", "--dir", tmp_path, "--requirepass", password]
    with running(command, tmp_path / "valkey.log"):
        yield file
