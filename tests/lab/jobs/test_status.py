"""`status` and `run` on a cluster that has jobs, members and troubles."""

import json
import signal

import pytest

APPS = "/var/lib/nvidia-standin/apps"
HUNG = "/usr/local/bin/nvidia-smi"


def status(site, *flags, code=0):
    return site.run("gpufab", "status", "--json", "--timeout", "20", *flags, code=code).events[-1]


def groups(site, *words, code=0):
    found = site.run("fab", "run", "--json", *words, code=code).events[-1]["groups"]
    return [(group["nodes"], group["exit_code"], group["output"]) for group in found]


@pytest.mark.promise("status")
def test_a_member_sees_who_holds_each_gpu_and_what_is_deferred(site):
    site.sh("node1", f"echo '{site.gpus['node1'][1]}, 1, 30100, /usr/bin/[red]python3' > {APPS}")
    job = site.submit("--np", "1", "--limit", "node3", "--script", "hold.py", "-u", "bob")
    try:
        site.configure(**site.settings, docker_daemon_json={"log-opts": {"max-size": "1g"}})
        site.bootstrap("--limit", "node3", "--roles", "docker")
        seen = status(site, "-u", "alice")
        screen = site.run("fab", "status", "--timeout", "20").out
    finally:
        site.sh("node1", f"rm {APPS}")
        site.run("fab", "stop", "--force", "--grace", "0", job)
        site.configure(**site.settings)
        site.bootstrap("--limit", "node3", "--roles", "docker")
    nodes = seen["nodes"]
    assert [(node["free"], node["slots"]) for node in nodes.values()] == [(3, 4), (2, 2), (1, 2)]
    assert [(gpu["job"], gpu["user"]) for gpu in nodes["node3"]["gpus"]] == [(job, "bob"), ("", "")]
    assert (seen["jobs"][0]["id"], seen["jobs"][0]["state"]) == (job, "running")
    assert [(one["role"], one["resource"]) for one in nodes["node3"]["deferred"]] == [("docker", "service docker")]
    assert "GPUs: 6 of 8 free" in screen
    assert "[red]python3 (pid 1, root)" in screen
    assert "node3: deferred: service docker: the service must restart" in screen
    assert not site.host("node3").file("/var/lib/gpufab/deferred.json").exists


@pytest.mark.heavy
def test_a_hung_nvidia_smi_a_hung_docker_and_a_dead_node_hold_up_nothing(site):
    site.configure(**{**site.settings, "ssh_connect_timeout": 3000})  # longer than the harness waits
    site.sh("node1", f"printf '#!/bin/sh\\nexec sleep 4321' > {HUNG}; chmod +x {HUNG}")
    site.sh("node2", "systemctl kill --kill-who=main -s STOP docker")
    site.sh("node3", "iptables -I INPUT -p tcp --dport 22 -j DROP")
    try:
        done = site.run("gpufab", "status", "--json", code=1)
    finally:
        site.sh("node1", f"rm {HUNG}")
        site.sh("node2", "systemctl kill --kill-who=main -s CONT docker")
        site.sh("node3", "iptables -D INPUT -p tcp --dport 22 -j DROP")
    one, two, three = done.events[-1]["nodes"].values()
    assert (one["problems"], one["docker"]) == (["nvidia-smi: no answer in 3 s"], "running")
    assert (two["docker"], len(two["gpus"]), two["free"]) == ("hung", 2, 0)
    assert three["state"] == "unreachable"
    assert site.sh("node1", "pgrep -f '[s]leep 4321' || true") == ""


@pytest.mark.heavy
def test_watch_keeps_its_sessions_and_picks_up_a_node_that_comes_back(site):
    def await_state(state):
        events = map(json.loads, process.stdout)
        next(one for one in events if one["event"] == "status" and one["nodes"]["node2"]["state"] == state)

    logins = "journalctl -o cat -u ssh | grep -c 'Accepted .* for ops'"
    before = int(site.sh("node1", logins))
    process = site.start("gpufab", "status", "--watch", "--json")
    try:
        await_state("up")
        site.lab.power_off("node2")
        await_state("unreachable")
        site.lab.power_on("node2")
        await_state("up")
    finally:
        process.send_signal(signal.SIGINT)
        site.finish(process, 130)
    assert int(site.sh("node1", logins)) == before + 1


def test_run_folds_equal_outputs_as_the_login_user_or_as_root(site):
    assert groups(site, "--", "printf", "%s|", "a b", "$HOME") == [(site.names, 0, "a b|$HOME|")]
    assert groups(site, "-u", "alice", "--limit", "node2", "whoami") == [(["node2"], 0, "alice\n")]
    odd = r"whoami; cat; [ $(hostname) != node2 ] || { printf '\033[2Jodd\n' >&2; exit 3; }"
    done = site.run("gpufab", "run", "--become", odd, code=1)
    assert done.out == "node[1,3] (2 nodes):\n    root\nnode2: exit 3\n    root\n    odd\n"


@pytest.mark.heavy
def test_run_leaves_nothing_behind_at_its_time_limit_or_at_ctrl_c(site):
    assert groups(site, "--timeout", "1", "echo began; sleep 4321 | cat", code=1) == [(site.names, 124, "began\n")]
    process = site.start("gpufab", "run", "--sudo", "--timeout", "999", "sleep 4321 | cat")
    for name in site.names:
        site.wait_for(name, "pgrep -xf 'sleep 4321'")
    process.send_signal(signal.SIGINT)
    assert "node[1-3] (3 nodes): interrupted" in site.finish(process, 130).out
    for name in site.names:
        site.wait_for(name, "! pgrep -xf 'sleep 4321'")
    assert "alice has no sudo rights" in site.run("gpufab", "run", "-b", "-u", "alice", "true", code=1).err
