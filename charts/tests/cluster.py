"""A real Kubernetes control plane, in a network namespace that has no way out."""

import contextlib
import ctypes
import json
import os
import secrets
import ssl
import subprocess
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/kvrack"
# The address at which pods reach this namespace. Theirs follow it.
SUBNET = "192.0.2"
GATEWAY = f"{SUBNET}.1"
# Only a hang takes this long.
PATIENCE = 90
CONTROLLERS = "daemonset,deployment,replicaset,endpointslice,serviceaccount,garbagecollector"


def until(condition):
    """Waits for what another process is about to do, and gives the condition's value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def run(*command, **options):
    """The output of a command, which must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert done.returncode == 0, f"{command[-1]}\n{done.stdout}{done.stderr}"
    return done.stdout


def start(command, log):
    """Starts a process that cannot outlive the calling thread."""
    with log.open("a") as output:
        return subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )


@contextlib.contextmanager
def running(command, log):
    with start(command, log) as process:
        try:
            yield process
        finally:
            process.kill()


def fetch(request, context=None):
    with urllib.request.urlopen(request, timeout=PATIENCE, context=context) as answer:
        return answer.read().decode()


def answers(request):
    try:
        request()
    except OSError:
        return False
    return True


def isolate_network():
    """Moves this thread, and all that it starts later, to a new network namespace."""
    clone_newnet = 0x40000000
    if ctypes.CDLL(None, use_errno=True).unshare(clone_newnet):
        raise OSError(ctypes.get_errno(), "these tests need root, for a network namespace")
    # Without an address of its own, a bridge would change it as pods come and go.
    links = f"""link set lo up
        link add name pods address 02:00:00:00:00:01 type bridge
        address add {GATEWAY}/24 dev pods
        link set pods up"""
    run("ip", "-batch", "-", input=links)


class Api:
    def __init__(self, folder):
        self.url, self.token = "https://127.0.0.1:6443", secrets.token_hex()
        self.certificate = folder / "apiserver.crt"

    def text(self, path, method="GET", body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": f"application/{kind}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        return fetch(request, ssl.create_default_context(cafile=self.certificate))

    def __call__(self, path, method="GET", body=None):
        return json.loads(self.text(path, method, body))

    def kubeconfig(self):
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }


@contextlib.contextmanager
def control_plane(folder):
    """Runs etcd, the API server, the controllers and the scheduler, and writes $KUBECONFIG."""
    api, kubeconfig, key = Api(folder), Path(os.environ["KUBECONFIG"]), folder / "accounts.key"
    kubeconfig.write_text(json.dumps(api.kubeconfig()))
    (folder / "tokens").write_text(f"{api.token},admin,admin,system:masters\n")
    run("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", key)
    with contextlib.ExitStack() as processes:

        def serve(program, *arguments):
            processes.enter_context(running([program, *arguments], folder / f"{program}.log"))

        serve(
            "etcd",
            f"--data-dir={folder}/etcd",
            "--listen-client-urls=http://127.0.0.1:2379",
            "--advertise-client-urls=http://127.0.0.1:2379",
            "--heartbeat-interval=10",
            "--election-timeout=50",
            "--unsafe-no-fsync",
        )
        serve(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            f"--advertise-address={GATEWAY}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=198.51.100.0/24",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://127.0.0.1:6443",
            # No controller watches the nodes' health, so none would take that taint off.
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        until(lambda: answers(lambda: api.text("/readyz")))
        client = [f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        serve("kube-controller-manager", *client, f"--controllers={CONTROLLERS}")
        serve("kube-scheduler", *client)
        yield api
