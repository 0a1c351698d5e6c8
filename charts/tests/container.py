"""A stand-in for a container runtime.

A container gets its own mounts and PIDs, its pod's network, and the user, groups, capabilities and
read-only mounts that its spec asks for. Its image is this host's /usr with a folder of programs.
No limit on memory and no seccomp profile is applied.
"""

import os
import re
import shlex
import signal
from pathlib import Path

from cluster import start

SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64"]
PATH = "/opt/bin:/usr/bin:/usr/sbin:/bin"


def field(pod, path):
    """A value of the downward API."""
    if annotation := re.fullmatch(r"metadata\.annotations\['(.*)'\]", path):
        return pod["metadata"]["annotations"][annotation[1]]
    section, name = path.split(".")
    return pod[section][name]


def expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda match: variables.get(match[1], match[0]), text)


def variables_of(pod, spec):
    variables = {"PATH": PATH, "AWS_EC2_METADATA_DISABLED": "true"}
    for it in spec.get("env", []):
        if "valueFrom" in it:
            variables[it["name"]] = field(pod, it["valueFrom"]["fieldRef"]["fieldPath"])
        else:
            variables[it["name"]] = expand(it["value"], variables)
    return variables


def privileges(security):
    assert security["capabilities"]["drop"] == ["ALL"]
    assert not security["allowPrivilegeEscalation"]
    assert security["runAsUser"] or not security["runAsNonRoot"], "a kubelet would refuse it"
    added = "".join(f",+{it.lower()}" for it in security["capabilities"].get("add", []))
    groups = [security["runAsGroup"], *security.get("supplementalGroups", [])]
    return [
        "setpriv",
        f"--reuid={security['runAsUser']}",
        f"--regid={security['runAsGroup']}",
        f"--groups={','.join(map(str, groups))}",
        f"--bounding-set=-all{added}",
        "--no-new-privs",
        "--pdeathsig=KILL",
    ]


class Container:
    """`image` maps paths inside to those of this host, and `volumes` names to the latter."""

    def __init__(self, pod, spec, folder, network, image, volumes):
        self.spec, self.log = spec, folder / f"{spec['name']}.log"
        security = pod["spec"]["securityContext"] | spec["securityContext"]
        variables = variables_of(pod, spec)
        self.prefix = [*privileges(security), "env", "-i", *map("=".join, variables.items())]
        command = [expand(it, variables) for it in spec["command"] + spec.get("args", [])]

        root = folder / spec["name"]
        (root / "etc").mkdir(parents=True)
        (root / "etc/nsswitch.conf").write_text("hosts: files\n")
        (root / "etc/host.conf").write_text("multi on\n")
        (root / "tmp").mkdir()
        (root / "tmp").chmod(0o1777)
        (root / "proc").mkdir()
        binds = [(it, it, True) for it in [*SYSTEM, "/sys", "/dev"] if os.path.exists(it)]
        binds += [(source, path, True) for path, source in image.items()]
        for it in spec["volumeMounts"]:
            binds.append((volumes[it["name"]], it["mountPath"], it.get("readOnly")))

        steps = [["mount", "--bind", root, root], ["mount", "-t", "proc", "proc", root / "proc"]]
        for source, path, is_read_only in binds:
            target = root / path.lstrip("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.mkdir(exist_ok=True) if Path(source).is_dir() else target.touch()
            steps.append(["mount", "-o", "bind,ro" if is_read_only else "bind", source, target])
        if security.get("readOnlyRootFilesystem"):
            steps.append(["mount", "-o", "remount,bind,ro", root])
        steps.append(["exec", "chroot", root, *self.prefix, *command])
        script = "\n".join(shlex.join(map(str, step)) for step in steps)
        namespaces = ["unshare", "--mount", "--ipc", "--pid", "--kill-child"]
        self.process = start([*network, *namespaces, "sh", "-ec", script], self.log)

    def pid(self):
        """That of its first process, as this host numbers it."""
        parent = self.process.pid
        return int(Path(f"/proc/{parent}/task/{parent}/children").read_text())

    def enter(self):
        """What `kubectl exec` would put before a command."""
        namespaces = ["--mount", "--ipc", "--pid", "--net", "--root", "--wd"]
        return ["nsenter", f"--target={self.pid()}", *namespaces, *self.prefix]

    def has_succeeded(self):
        return self.process.poll() == 0

    def stop(self, grace_seconds):
        """As in a real container, the first process ignores SIGTERM unless it has a handler."""
        try:
            if self.process.poll() is None:
                os.kill(self.pid(), signal.SIGTERM)
                self.process.wait(grace_seconds)
        finally:
            self.process.kill()
            self.process.wait()
