import copy
import gzip
import os
import re
import subprocess
import tomllib
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import ray
import yaml

ROOT = Path(__file__).resolve().parents[2]
OBJECTS = [
    each
    for path in sorted((ROOT / "infra/kubernetes").glob("*.yaml"))
    for each in yaml.safe_load_all(path.read_text())
]
BY_NAME = {f"{each['kind']}/{each['metadata']['name']}": each for each in OBJECTS}
RAYS = [name for name in BY_NAME if name.startswith("Ray")]
DETECT, TRAIN = (BY_NAME[f"RayJob/rayrcnn-{name}"]["spec"] for name in ("detect", "train"))


def closed(schema):
    """Kubernetes drops unknown fields without a word, so here they are errors."""
    if isinstance(schema, dict):
        schema = {key: closed(value) for key, value in schema.items()}
        if schema.get("type") == "object" and "properties" in schema:
            schema.setdefault("additionalProperties", False)
    return schema


@pytest.mark.parametrize("name", RAYS)
def test_fits_kuberays_schema(shared, name):
    manifest = BY_NAME[name]
    with gzip.open(shared / f"data/kuberay/ray.io_{manifest['kind'].lower()}s.yaml.gz") as file:
        versions = yaml.load(file, yaml.CSafeLoader)["spec"]["versions"]
    (version,) = (v for v in versions if manifest["apiVersion"] == f"ray.io/{v['name']}")
    validator = jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"]))
    validator.validate(manifest)
    assert not validator.is_valid(yaml.safe_load(yaml.dump(manifest).replace("limits", "limit")))


@pytest.mark.parametrize("name", [name for name in BY_NAME if name not in RAYS])
def test_fits_kubernetes_schema(name):
    kubernetes_validate.validate(copy.deepcopy(BY_NAME[name]), "1.34", strict=True)


def test_both_schedules_run_the_same_job():
    assert BY_NAME["RayCronJob/rayrcnn-nightly"]["spec"]["jobTemplate"] == DETECT


@pytest.mark.parametrize(("job", "option"), [(DETECT, "max_gpus"), (TRAIN, "workers")])
def test_the_entry_point_is_a_real_call_for_the_gpus_there_are(parse, job, option):
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    per_pod = group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    arguments = parse(job["entrypoint"])
    assert (arguments["device"], arguments[option]) == ("cuda", group["maxReplicas"] * per_pod)


@pytest.mark.parametrize("job", [DETECT, TRAIN])
def test_a_cluster_is_private_current_and_ends(job):
    cluster = job["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert cluster["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    assert job["shutdownAfterJobFinishes"]


def test_every_file_names_this_version_and_no_secret():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    files = [ROOT / "infra/Dockerfile", *(ROOT / "infra").glob("*/*.yaml")]
    text = "".join(path.read_text() for path in files)
    assert set(re.findall(r"/rayrcnn:(\S+)", text)) == {version}
    assert not re.search(r"AKIA|SECRET_ACCESS_KEY|RAY_AUTH_TOKEN|kind: Secret|0\.0\.0\.0", text)


@pytest.mark.parametrize(("end", "code"), [("Complete", 0), ("Failed", 1), ("ValidationFailed", 1)])
def test_the_cron_job_ends_as_its_ray_job_does(tmp_path, end, code):
    pod = BY_NAME["CronJob/rayrcnn-nightly"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    kubectl = f"echo $1 >> verbs; [ $(wc -l < verbs) -lt 4 ] && echo Running || echo {end}"
    for name, script in (("kubectl", kubectl), ("sleep", "")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}"}
    done = subprocess.run(
        pod["containers"][0]["command"], cwd=tmp_path, env=environment, timeout=30
    )

    verbs = (tmp_path / "verbs").read_text().split()
    assert (done.returncode, verbs) == (code, ["delete", "create", "get", "get"])
    assert set(verbs) <= set(BY_NAME["Role/rayrcnn-nightly"]["rules"][0]["verbs"])
