"""The commands of docs/kubernetes.md run, in their order, and do what it says."""

import json
import os
import re
import shlex

from cluster import CHART, ROOT, run, until

GUIDE = (ROOT / "docs/kubernetes.md").read_text()
LABELS = {"nvidia.com/gpu.present": "true"}
# These need Docker, and a real vLLM.
LEFT_OUT = {"Build the image", "See a hit"}


class Guide:
    def __init__(self, kubelet, folder):
        self.kubelet, self.folder = kubelet, folder
        (folder / "charts").symlink_to(CHART.parent)
        parts = re.split(r"^#+ (.*)\n", GUIDE, flags=re.MULTILINE)
        self.waiting = {}
        for heading, text in zip(parts[1::2], parts[2::2], strict=True):
            blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
            if blocks and heading not in LEFT_OUT:
                self.waiting[heading] = [it for it in blocks if "docker build" not in it]

    def follow(self, heading):
        return "".join(map(self.shell, self.waiting.pop(heading)))

    def shell(self, commands):
        # `kubectl exec` goes through a kubelet.
        commands = re.sub(
            "kubectl -n kvrack exec daemonset/kvrack --",
            lambda _: shlex.join(self.kubelet.live()["a"].main.enter()),
            commands,
        )
        variables = os.environ | {"REGISTRY": "registry.example.com/llm"}
        return run("bash", "-eo", "pipefail", "-c", commands, cwd=self.folder, env=variables)


def has_peers(pod, count):
    metrics = pod.tier("peers")["metrics"]
    return metrics["members"] - metrics["unreachable_members"] == count


def the_servers_start_on_the_chosen_nodes(guide, kubelet):
    assert re.search(r"^disk +disk +ready", guide.follow("Install the servers"), re.MULTILINE)
    assert sorted(kubelet.live()) == ["a", "b"]
    server = kubelet.live()["a"]
    assert server.replay(seed=1)["any"] < 1
    assert run(*server.main.enter(), "id", "-u") == "9470\n"
    for path, mode in {"/run/kvrack": 0o750, "/mnt/nvme/kvrack": 0o700}.items():
        found = kubelet.on_node("a", path).stat()
        assert (found.st_uid, found.st_mode & 0o777) == (9470, mode)
    port = server.resource["metadata"]["annotations"]["prometheus.io/port"]
    assert "kvrack_stored_chunks_total" in server.get(port, "/metrics")


def they_become_peers_and_a_new_node_joins(guide, kubelet):
    guide.follow("Let the servers share")
    servers = kubelet.live()
    assert servers["a"].replay(seed=1)["disk"] > 0
    kubelet.add_node("c", LABELS)
    newest = until(lambda: (pod := kubelet.live().get("c")) and pod.is_ready and pod)
    until(lambda: all(has_peers(it, 2) for it in kubelet.live().values()))
    assert newest.replay(seed=1)["peers"] == 1

    kubelet.api("/api/v1/nodes/c", "PATCH", {"metadata": {"labels": dict.fromkeys(LABELS)}})
    until(lambda: "c" not in kubelet.live())
    until(lambda: newest.address + " " not in kubelet.hosts("kvrack").read_text())
    assert servers["b"].replay(seed=1)["peers"] == 1


def an_engine_reaches_the_server_of_its_node(guide, kubelet):
    before = kubelet.live()
    guide.follow("Run vLLM")
    assert kubelet.live() == before, "a change to the engines has restarted the servers"
    [engine] = kubelet.live("vllm").values()
    arguments = engine.main.spec["args"]
    transfer = json.loads(arguments[arguments.index("--kv-transfer-config") + 1])
    socket = transfer["kv_connector_extra_config"]["socket"]
    assert engine.replay(1, socket)["any"] == 1
    assert "kind: Deployment" in guide.follow("Your own engines")
    return engine


def a_store_gets_chunks_with_the_password_of_a_secret(guide, kubelet, password):
    guide.follow("Add a shared store")
    server = kubelet.live()["a"]
    server.replay(seed=2)
    assert server.tier("valkey")["written_chunks"] > 0
    assert password not in guide.shell("helm get all kvrack -n kvrack")


def encryption_keeps_the_chunks_on_disk(guide, kubelet):
    held = kubelet.live()["a"].tier("disk")["chunks"]
    guide.follow("Encrypt")
    server = kubelet.live()["a"]
    assert server.kvrack("check")["key_files"] == ["/run/secrets/kvrack-keys/2027"]
    assert server.tier("disk")["chunks"] == held > 0


def the_monitor_finds_the_servers_under_the_name_that_the_alerts_expect(guide, kubelet):
    guide.follow("Monitor")
    operator = "/apis/monitoring.coreos.com/v1/namespaces/kvrack"
    monitor = kubelet.api(f"{operator}/podmonitors/kvrack")["spec"]
    server = kubelet.live()["a"]
    metadata = server.resource["metadata"]
    assert monitor["selector"]["matchLabels"].items() <= metadata["labels"].items()
    assert "prometheus.io/scrape" not in metadata["annotations"]
    ports = {it["name"]: it["containerPort"] for it in server.main.spec["ports"]}
    assert "kvrack_" in server.get(ports[monitor["podMetricsEndpoints"][0]["port"]], "/metrics")
    [alerts] = kubelet.api(f"{operator}/prometheusrules/kvrack")["spec"]["groups"]
    assert f'job="{metadata["labels"][monitor["jobLabel"]]}"' in alerts["rules"][0]["expr"]
    dashboard = kubelet.api("/api/v1/namespaces/kvrack/configmaps/kvrack-dashboard")["data"]
    shipped = (ROOT / "examples/monitoring/dashboard.json").read_text()
    assert json.loads(dashboard["kvrack.json"]) == json.loads(shipped)


def a_bad_upgrade_stops_at_one_node(guide, kubelet):
    before = kubelet.live()
    wrong = "--set-json 'encryption.keys=[\"absent\"]'"
    guide.shell(f"helm upgrade kvrack charts/kvrack -n kvrack -f kvrack-values.yaml {wrong}")
    [failed] = until(lambda: [it for it in kubelet.live().values() if it.failure()])
    assert "/run/secrets/kvrack-keys/absent" in failed.failure()
    guide.follow("Upgrade")
    [spared] = set(before) - {failed.node}
    assert kubelet.live()[spared] is before[spared]
    assert all(it.is_ready for it in kubelet.live().values())


def a_clear_reaches_the_other_node_and_the_folders_stay(guide, kubelet):
    clear, uninstall = guide.waiting.pop("Uninstall")[0].splitlines()
    assert kubelet.live()["b"].tier("disk")["chunks"] > 0
    # The pods of the last minute's upgrades are still members, so it has to name those.
    said = guide.shell(f"{clear} 2>&1 || echo status $?")
    gone = [it.address for it in kubelet.pods.values() if not it.is_alive()]
    assert "status" not in said or any(f"{it}:9471" in said for it in gone), said
    until(lambda: kubelet.live()["b"].tier("disk")["chunks"] == 0)
    guide.shell(uninstall)
    until(lambda: not kubelet.live())
    assert any(kubelet.on_node("a", "/var/lib/kvrack").iterdir())


def test_the_guide_from_installing_to_uninstalling(kubelet, valkey, tmp_path):
    kubelet.add_node("a", LABELS)
    kubelet.add_node("b", LABELS)
    kubelet.add_node("without-gpu", {})
    guide = Guide(kubelet, tmp_path)

    the_servers_start_on_the_chosen_nodes(guide, kubelet)
    they_become_peers_and_a_new_node_joins(guide, kubelet)
    engine = an_engine_reaches_the_server_of_its_node(guide, kubelet)
    a_store_gets_chunks_with_the_password_of_a_secret(guide, kubelet, valkey.read_text())
    # Its mount has outlasted the server that it first met.
    engine.replay(seed=3)
    kubelet.live()["b"].replay(seed=4)
    encryption_keeps_the_chunks_on_disk(guide, kubelet)
    the_monitor_finds_the_servers_under_the_name_that_the_alerts_expect(guide, kubelet)
    a_bad_upgrade_stops_at_one_node(guide, kubelet)
    a_clear_reaches_the_other_node_and_the_folders_stay(guide, kubelet)

    assert not guide.waiting, "these sections of the guide have not run"
    assert not kubelet.overlaps
    servers = [it.containers.get("kvrack") for it in kubelet.pods.values()]
    statuses = [it.process.returncode for it in servers if it]
    assert [it for it in statuses if it] == [2], "only the bad upgrade may end a server badly"
