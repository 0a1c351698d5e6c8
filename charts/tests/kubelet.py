"""A stand-in for the kubelets and the cluster's DNS.

It runs the pods that the real scheduler has placed, and reports them to the API server. A node is a
folder, under which its hostPath volumes lie. DNS is an /etc/hosts that follows the real
EndpointSlices. A container that exits is not started again.
"""

import base64
import contextlib
import functools
import itertools
import json
import os
import threading

from cluster import GATEWAY, SUBNET, answers, fetch, run, running, until
from container import Container, field


class Stopped(Exception):
    """The pod was deleted, or one of its containers has failed."""


class Pod(threading.Thread):
    def __init__(self, kubelet, resource, number):
        super().__init__(daemon=True)
        self.kubelet, self.resource, self.number = kubelet, resource, number
        self.spec, metadata = resource["spec"], resource["metadata"]
        self.namespace, self.node = metadata["namespace"], self.spec["nodeName"]
        self.path = f"/api/v1/namespaces/{self.namespace}/pods/{metadata['name']}"
        self.folder = kubelet.folder / "pods" / metadata["name"]
        self.address = f"{SUBNET}.{number}"
        self.containers, self.is_ready, self.deleted = {}, False, threading.Event()

    def run(self):
        self.folder.mkdir(parents=True)
        with running(["unshare", "--net", "sleep", "infinity"], self.folder / "pause") as pause:
            with contextlib.suppress(Stopped):
                self._start(self._connect(pause.pid))
            self.deleted.wait()
            self.is_ready = False
            for container in self.containers.values():
                container.stop(self.spec["terminationGracePeriodSeconds"])
        answers(lambda: self.kubelet.api(self.path, "DELETE", {"gracePeriodSeconds": 0}))

    def _connect(self, pid):
        """Gives the pod its address, and returns the command that enters its network."""
        ours = os.readlink("/proc/thread-self/ns/net")
        until(lambda: os.readlink(f"/proc/{pid}/ns/net") != ours)
        outside = f"""link add name pod{self.number} type veth peer name eth0 netns {pid}
            link set pod{self.number} master pods up"""
        inside = f"link set lo up\naddress add {self.address}/24 dev eth0\nlink set eth0 up"
        network = ["nsenter", f"--target={pid}", "--net"]
        run("ip", "-batch", "-", input=outside)
        run(*network, "ip", "-batch", "-", input=inside)
        return network

    def _start(self, network):
        volumes = {it["name"]: self._volume(it) for it in self.spec["volumes"]}
        self._report(podIP=self.address, podIPs=[{"ip": self.address}])

        def start(spec):
            image = self.kubelet.image | {"/etc/hosts": self.kubelet.hosts(self.namespace)}
            container = Container(self.resource, spec, self.folder, network, image, volumes)
            self.containers[spec["name"]] = container
            return container

        for spec in self.spec["initContainers"]:
            container = start(spec)
            self._wait(container.has_succeeded)
        [spec] = self.spec["containers"]
        self.main = start(spec)
        ports = {it["name"]: it["containerPort"] for it in spec["ports"]}
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            get = spec[probe]["httpGet"]
            request = functools.partial(self.get, ports[get["port"]], get["path"])
            self._wait(functools.partial(answers, request))
        self.is_ready = True
        self._report(phase="Running", conditions=[{"type": "Ready", "status": "True"}])

    def _volume(self, volume):
        if host := volume.get("hostPath"):
            path = self.kubelet.on_node(self.node, host["path"])
            if host["type"] == "DirectoryOrCreate":
                path.mkdir(parents=True, exist_ok=True)
            self._wait(path.is_dir)
            return path
        path = self.folder / "volumes" / volume["name"]
        path.mkdir(parents=True)
        if source := volume.get("secret"):
            secret = f"/api/v1/namespaces/{self.namespace}/secrets/{source['secretName']}"
            data = self.kubelet.api(secret)["data"]
            files = {name: base64.b64decode(text) for name, text in data.items()}
        elif source := volume.get("downwardAPI"):
            paths = {it["path"]: it["fieldRef"]["fieldPath"] for it in source["items"]}
            files = {name: field(self.resource, it).encode() for name, it in paths.items()}
        else:
            assert "emptyDir" in volume
            path.chmod(0o777)
            files = {}
        for name, data in files.items():
            (path / name).write_bytes(data)
            (path / name).chmod(source["defaultMode"])
        return path

    def _wait(self, condition):
        while not condition():
            if self.deleted.wait(0.03) or self.failure():
                raise Stopped

    def _report(self, **status):
        self.resource["status"] |= status
        answers(lambda: self.kubelet.api(f"{self.path}/status", "PATCH", {"status": status}))

    def failure(self):
        """The log of a container that has failed, if any has."""
        failed = (it for it in list(self.containers.values()) if it.process.poll())
        return next((it.log.read_text() or "no output" for it in failed), None)

    def get(self, port, path):
        return fetch(f"http://{self.address}:{port}{path}")

    def kvrack(self, *arguments):
        return json.loads(run(*self.main.enter(), "kvrack", *arguments, "--json"))

    def tier(self, name):
        return next(it for it in self.kvrack("status")["tiers"] if it["name"] == name)

    def replay(self, seed, socket="/run/kvrack/kvrack.sock"):
        """The share of some chats that each tier supplied. The replay checks every byte."""
        small = ["--requests=10", "--chunk-bytes=4KiB", f"--seed={seed}"]
        result = self.kvrack("replay", "--socket", socket, *small)
        shares = {it["name"]: it["hit_chunks"] / result["chunks"] for it in result["tiers"]}
        return shares | {"any": result["hit_ratio"]}


class Kubelet(threading.Thread):
    numbers = itertools.count(2)

    def __init__(self, api, folder, image):
        super().__init__(daemon=True)
        self.api, self.folder, self.image = api, folder, image
        self.pods, self.nodes, self.closing = {}, [], threading.Event()
        self.names = "127.0.0.1 localhost\n"
        # Each server that was started while another of its node still ran.
        self.overlaps = []

    def add_node(self, name, labels):
        room = {"cpu": "32", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": "1"}
        node = {
            "metadata": {"name": name, "labels": {"kubernetes.io/os": "linux"} | labels},
            "spec": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]},
            "status": {"capacity": room, "allocatable": room},
        }
        self.api("/api/v1/nodes", "POST", node)
        self.nodes.append(name)

    def add_name(self, name):
        """Makes a name stand for the tests' own address."""
        self.names += f"{GATEWAY} {name}\n"

    def on_node(self, node, path):
        return self.folder / node / path.lstrip("/")

    def hosts(self, namespace):
        path = self.folder / f"{namespace}.hosts"
        if not path.exists():
            path.write_text(self.names)
        return path

    def live(self, name="kvrack"):
        """The pods whose container has this name, by node."""
        pods = [it for it in list(self.pods.values()) if it.is_alive()]
        return {it.node: it for it in pods if it.spec["containers"][0]["name"] == name}

    def run(self):
        while not self.closing.wait(0.1):
            self._follow_pods()
            self._follow_endpoints()

    def _follow_pods(self):
        for resource in self.api("/api/v1/pods")["items"]:
            uid, node = resource["metadata"]["uid"], resource["spec"].get("nodeName")
            if node in self.nodes and uid not in self.pods:
                if node in self.live(resource["spec"]["containers"][0]["name"]):
                    self.overlaps.append(resource["metadata"]["name"])
                self.pods[uid] = Pod(self, resource, next(self.numbers))
                self.pods[uid].start()
            if uid in self.pods and "deletionTimestamp" in resource["metadata"]:
                self.pods[uid].deleted.set()

    def _follow_endpoints(self):
        texts = {pod.namespace: self.names for pod in self.pods.values()}
        for it in self.api("/apis/discovery.k8s.io/v1/endpointslices")["items"]:
            namespace, labels = it["metadata"]["namespace"], it["metadata"]["labels"]
            for endpoint in it["endpoints"] or []:
                if namespace in texts and endpoint["conditions"]["ready"]:
                    name = labels["kubernetes.io/service-name"]
                    texts[namespace] += f"{endpoint['addresses'][0]} {name}\n"
        for namespace, text in texts.items():
            # Containers have this very file mounted, and must never find it empty.
            with self.hosts(namespace).open("r+") as file:
                file.write(text)
                file.truncate()

    def close(self):
        self.closing.set()
        self.join()
        for node in self.nodes:
            self.api(f"/api/v1/nodes/{node}", "DELETE")
        for pod in self.pods.values():
            pod.deleted.set()
        for pod in self.pods.values():
            pod.join()


@contextlib.contextmanager
def kubelets(api, folder, image):
    """At the end it prints the containers' logs, which pytest shows if the test has failed."""
    with contextlib.closing(Kubelet(api, folder, image)) as kubelet:
        kubelet.start()
        yield kubelet
    for log in sorted(folder.glob("pods/*/*.log")):
        print(f"== {log.parent.name} {log.stem}\n{log.read_text()[-1500:]}")
