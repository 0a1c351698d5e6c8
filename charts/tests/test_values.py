"""What the chart makes of values that the guide does not give, and which it refuses."""

import json
import os
import subprocess
import tomllib

import pytest
from cluster import CHART, ROOT, run, until

IMAGE = {"image": {"repository": "registry.example.com:5000/kvrack"}}
SECRET = "do-not-show"
MIB = 1 << 20


def store(**options):
    return {"sharedTiers": [{"type": "valkey", "options": {"url": "redis://cache"} | options}]}


def render(values, release="kvrack"):
    """The objects by kind and name, as the API server would store them."""
    text = run("helm", "template", release, CHART, "-f", "-", input=json.dumps(IMAGE | values))
    create = ["kubectl", "create", "--dry-run=server", "--validate=strict", "-o=json", "-f", "-"]
    output, objects = run(*create, input=text), {}
    while output := output.lstrip():
        it, end = json.JSONDecoder().raw_decode(output)
        objects[it["kind"], it["metadata"]["name"]], output = it, output[end:]
    return objects


def check(pod, tmp_path):
    """What kvrack makes of a pod's config."""
    (tmp_path / "kvrack.yaml").write_text(pod["metadata"]["annotations"]["kvrack/config"])
    return json.loads(
        run(os.environ["KVRACK_TEST_COMMAND"], "check", "--json", tmp_path / "kvrack.yaml")
    )


def add_namespace(api, name, secrets):
    api("/api/v1/namespaces", "POST", {"metadata": {"name": name}})
    for secret, data in secrets.items():
        body = {"metadata": {"name": secret}, "stringData": data}
        api(f"/api/v1/namespaces/{name}/secrets", "POST", body)


def install(namespace, release, values):
    values = json.dumps(IMAGE | values)
    run("helm", "install", release, CHART, "-n", namespace, "-f", "-", input=values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {}}, "image.repository: it is missing"),
        ({"image": {"repository": "host:5000/kvrack:1"}}, "give that as image.tag"),
        ({"vllm": {"enabled": True}}, "vllm.image: it is missing"),
        ({"ram": {"capacty": "1GiB"}}, "capacty"),
        ({"resources": {}}, "resources"),
        ({"ram": {"eviction": "newest"}}, "learned"),
        ({"ram": {"capacity": 64}}, 'ram.capacity: "64" is not a size'),
        ({"disk": {"capacity": "2 terabytes"}}, 'disk.capacity: "2 terabytes" is not a size'),
        ({"pool": {"staging": "0MiB"}}, "pool.staging: it is 0"),
        ({"memoryOverhead": "10MiB"}, "at least 256MiB"),
        ({"maxUnavailable": 0}, "maxUnavailable"),
        ({"disk": {"hostPaths": ["/mnt"]}}, "at least two levels deep"),
        ({"disk": {"hostPaths": ["/mnt/nvme/.."]}}, "cannot be a folder of kvrack's"),
        ({"disk": {"hostPaths": ["/var/lib/kvrack/chunks"]}}, "overlap"),
        ({"peers": {"options": {"tls": False}}}, "peers.secretName: it is missing"),
        ({"encryption": {"keys": ["new"]}}, "nothing would be encrypted"),
        ({"encryption": {"migrate": "convert"}}, "convert needs encryption.secretName"),
        ({"sharedTiers": [{"type": "cpu", "options": {}}]}, "valkey"),
        (store(Password=SECRET), "give password_file"),
        (store(secret_access_key=SECRET), "give secret_access_key_file"),
        (store(url=f"redis://:{SECRET}@cache"), "the login in a URL"),
        (store(password_file="/run/secrets/valkey/password"), "Secret valkey, which is not"),
        (
            {"peers": {"secretName": "a", "options": {"directory": f"redis://b:{SECRET}@cache"}}},
            "peers: the login in a URL",
        ),
        ({"ram": {"quotas": {"tenants": [{"salt": SECRET}]}}}, "KVRACK_TIERS_CPU_QUOTAS"),
        ({"env": [{"name": "AWS_SECRET_ACCESS_KEY", "value": SECRET}]}, "secretKeyRef"),
        ({"env": [{"name": "KVRACK_TIERS_0_CAPACITY", "value": "1TiB"}]}, "the memory limit"),
        ({"podLabels": {"app.kubernetes.io/name": "other"}}, "the chart sets"),
        ({"networkPolicy": {"httpFrom": [{}]}}, "httpFrom"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(values, message):
    command = ["helm", "template", CHART, "-f", "-"]
    done = subprocess.run(command, input=json.dumps(IMAGE | values), capture_output=True, text=True)
    assert done.returncode and message in done.stderr, done.stderr
    assert SECRET not in done.stderr


def test_the_chart_is_of_this_version_and_passes_helms_lint():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    assert f"\nversion: {version}\nappVersion: {version}\n" in (CHART / "Chart.yaml").read_text()
    run("helm", "lint", "--strict", CHART, "--set=image.repository=kvrack")


@pytest.mark.parametrize("ram", ["4GiB", "200Gi", "1.5 TB", "700MB"])
def test_the_memory_limit_follows_the_sizes_as_kvrack_reads_them(api, tmp_path, ram):
    pod = render({"ram": {"capacity": ram}})["DaemonSet", "kvrack"]["spec"]["template"]
    config, resources = check(pod, tmp_path), pod["spec"]["containers"][0]["resources"]
    assert resources["requests"]["memory"] == resources["limits"]["memory"]
    limit = resources["limits"]["memory"]
    limit = int(limit[:-2]) << {"Mi": 20, "Gi": 30}[limit[-2:]]
    index = sum(it["capacity_bytes"] for it in config["tiers"]) // 1024
    assert abs(limit - (config["pool_bytes"] + 4 * 256 * MIB + index + 1024 * MIB)) <= MIB


def test_every_value_reaches_kvrack_or_the_cluster(api, tmp_path):
    token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}
    values = {
        "imagePullSecrets": [{"name": "login"}],
        "ram": {
            "capacity": "1GiB",
            "eviction": "lru",
            "ttl": "1h",
            "pin_limit": "50%",
            "quotas": {"each": "5%"},
        },
        "disk": {
            "hostPaths": ["/mnt/a/kvrack", "/mnt/b/kvrack"],
            "write": "on_evict",
            "compression": "lossless",
            "options": {"io": "threads"},
        },
        "pool": {"numa": "off", "hugepages": False, "preallocate": True},
        "peers": {"secretName": "fleet", "timeout": "4s", "options": {"tls": False}},
        "sharedTiers": [{"type": "fs", "options": {"path": "/mnt/lustre/kv", "max_size": "1TiB"}}],
        "volumes": [{"name": "lustre", "persistentVolumeClaim": {"claimName": "lustre"}}],
        "volumeMounts": [{"name": "lustre", "mountPath": "/mnt/lustre"}],
        "encryption": {"secretName": "fleet", "keys": ["new", "old"], "migrate": "erase"},
        "env": [{"name": "NO_PROXY", "value": "*"}],
        "ipv6": True,
        "maxUnavailable": "10%",
        "flushTimeoutSeconds": 120,
        "priorityClassName": "system-node-critical",
        "seccompProfile": {"type": "Localhost", "localhostProfile": "io-uring.json"},
        "serviceAccountAnnotations": {"example.com/role": "cache"},
        "podAnnotations": {"example.com/team": "llm"},
        "podLabels": {"team": "llm"},
        "vllm": {"enabled": True, "image": "vllm", "args": ["--enforce-eager"], "env": [token]},
    }
    # The longest name that Helm allows.
    objects = render(values, release="x" * 53)
    [pod] = [it["spec"]["template"] for (kind, _), it in objects.items() if kind == "DaemonSet"]
    config = check(pod, tmp_path)
    ram, disk, peers, shared = config["tiers"]
    assert (ram["eviction"], ram["ttl_seconds"], shared["type"]) == ("lru", 3600, "fs")
    assert (disk["write"], disk["options"]["io"]) == ("on_evict", "threads")
    assert (config["http"], peers["options"]["listen"]) == ("[::]:9470", "[::]:9471")
    assert config["key_files"] == ["/run/secrets/fleet/new", "/run/secrets/fleet/old"]
    [server] = pod["spec"]["containers"]
    mounts = {it["mountPath"] for it in server["volumeMounts"]}
    assert {*disk["options"]["path"], "/mnt/lustre", "/run/secrets/fleet"} <= mounts
    assert server["args"][-1] == "120s" and pod["spec"]["terminationGracePeriodSeconds"] > 120
    assert pod["spec"]["initContainers"][1]["args"] == ["migrate", "--clear"]


def test_the_policy_admits_only_the_fleet_to_its_port_and_nobody_for_an_empty_list(api):
    values = {"networkPolicy": {"httpFrom": []}}
    assert "ingress" not in render(values)["NetworkPolicy", "kvrack"]["spec"]
    objects = render(values | {"peers": {"secretName": "fleet"}})
    [rule] = objects["NetworkPolicy", "kvrack"]["spec"]["ingress"]
    members = objects["Service", "kvrack-peers"]["spec"]["selector"]
    assert rule["ports"] == [{"port": 9471, "protocol": "TCP"}]
    assert rule["from"] == [{"podSelector": {"matchLabels": members}}]


def test_a_folder_with_other_files_is_left_as_it_is(api, kubelet):
    folder = kubelet.on_node("busy", "/mnt/nvme")
    (folder / "models").mkdir(parents=True)
    kubelet.add_node("busy", {"pool": "busy"})
    values = {"nodeSelector": {"pool": "busy"}, "disk": {"hostPaths": ["/mnt/nvme"]}}
    add_namespace(api, "busy", {})
    install("busy", "kvrack", values)
    message = until(lambda: (pod := kubelet.live().get("busy")) and pod.failure())
    assert "/mnt/nvme is not kvrack's on this node" in message
    assert (folder.stat().st_uid, folder.stat().st_mode & 0o777) == (0, 0o755)


def test_two_releases_are_one_fleet_through_a_directory(api, kubelet, valkey):
    secrets = {"fleet": {"secret": "0123456789abcdef" * 4}, "valkey": {"word": valkey.read_text()}}
    directory = {"url": "redis://cache.internal", "password_file": "/run/secrets/valkey/word"}
    peers = {"secretName": "fleet", "options": {"directory": directory}}
    add_namespace(api, "pools", secrets)
    for pool, ram in {"small": "64MiB", "large": "1GiB"}.items():
        kubelet.add_node(pool, {"pool": pool})
        values = {"ram": {"capacity": ram}, "disk": {"enabled": False}, "secrets": ["valkey"]}
        install("pools", pool, values | {"nodeSelector": {"pool": pool}, "peers": peers})
        until(lambda pool=pool: (pod := kubelet.live().get(pool)) and pod.is_ready)
    small, large = kubelet.live()["small"], kubelet.live()["large"]
    assert small.replay(seed=1)["peers"] == 0
    until(
        lambda: (
            small.tier("peers")["metrics"]["published_hints_total"] >= small.tier("cpu")["chunks"]
        )
    )
    assert large.replay(seed=1)["peers"] == 1
