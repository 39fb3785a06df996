"""Generated Indexed Jobs, applied as they are."""

import pytest


def wait_for_condition(kubernetes, pods, job, kind):
    def found():
        return [c for c in kubernetes.get("job", job)["status"].get("conditions", ()) if c["type"] == kind]

    return pods.wait(found, f"{job} to be {kind}")[0]


def test_an_elastic_job_goes_on_without_pod_0_and_the_new_pod_0_rejoins(kubernetes, pods):
    flags = ("--name=t", "--nnodes=2:3", "--env=PAUSE=0.05")
    kubernetes.kubectl("apply", "-f-", text=pods.generate(*flags, "regression.py"))

    def latest(hostname):
        return (pods.records(hostname, "enter") or [{}])[-1]

    pods.wait(lambda: all(latest(f"t-{index}").get("size") == 3 for index in range(3)), "three to train")
    before, old = latest("t-1"), pods.find("t-0")
    kubernetes.kubectl("delete", "pod", old["metadata"]["name"])
    joined = pods.wait(lambda: latest("t-0"), "the new pod 0 to train")
    assert pods.find("t-0")["status"]["podIP"] != old["status"]["podIP"]
    pods.wait(lambda: latest("t-1")["generation"] == joined["generation"], "pod 1's word on it")
    without, *meanwhile, again = [
        each for each in pods.records("t-1", "enter") if each["generation"] > before["generation"]
    ]
    assert (without["size"], again["size"], joined["size"]) == (2, 3, 3)
    assert all(each["size"] == 2 for each in meanwhile)  # While the new worker is on its way.
    assert without["pid"] == again["pid"] == before["pid"]
    assert joined["steps"] == again["steps"] > without["steps"] > 0
    assert not kubernetes.get("job", "t")["status"].get("succeeded")

    health = kubernetes.kubectl(
        "get", "--raw", f"/api/v1/namespaces/default/pods/{name_of(pods, 't-1')}:29401/proxy/"
    )
    assert '"workers":1' in health
    (kubernetes.work / "done").touch()
    wait_for_condition(kubernetes, pods, "t", "Complete")


def name_of(pods, hostname):
    return pods.find(hostname)["metadata"]["name"]


def test_arguments_and_variables_arrive_as_they_were_typed(kubernetes, pods):
    words = [
        "$(HOSTNAME)",
        "$$",
        "$$(RECONVENE_TOKEN)",
        "$(RECONVENE_TOKEN)",
        "$",
        "y",
        "1e3",
        "",
        "a: b\n#",
        "é😀'\"",
    ]
    script = "import os, sys, kit; kit.record(words=sys.argv[1:], note=os.environ['NOTE'])"
    (kubernetes.work / "echo.py").write_text(script)
    kubernetes.kubectl(
        "apply", "-f-", text=pods.generate("--nnodes=2", "--env=NOTE=$(A),$$", "echo.py", *words)
    )
    wait_for_condition(kubernetes, pods, "echo", "Complete")
    for index in range(2):
        (record,) = pods.records(f"echo-{index}")
        assert (record["RANK"], record["words"], record["note"]) == (str(index), words, "$(A),$$")
        assert "no token" not in pods.log(f"echo-{index}")


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [("bug", 1, "ValueError: the loss is NaN"), ("absent", 2, "cannot find the script")],
)
def test_a_failure_ends_the_job_and_is_the_pods_termination_message(kubernetes, pods, name, status, message):
    (kubernetes.work / "bug.py").write_text("print('noise')\nraise ValueError('the loss is NaN')")
    kubernetes.kubectl("apply", "-f-", text=pods.generate(f"{name}.py"))
    assert wait_for_condition(kubernetes, pods, name, "Failed")["reason"] == "PodFailurePolicy"
    ending = pods.ending(f"{name}-0")
    assert ending["exitCode"] == status and message in ending["message"]
    assert "reconvene:" not in ending["message"], "it is the log, to which Kubernetes falls back"
