"""The deployment files against their schemas, their own tools and each other."""

import json
import os
import re
import shlex
import subprocess
from importlib.metadata import version
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from typer.main import get_command

from deploy.rehearse_image import instructions_for
from hetero.cli.main import app

ROOT = Path(__file__).parents[2]
DEFINITIONS = ROOT.parent / "shared/data"
OBJECTS = [
    document
    for path in sorted((ROOT / "deploy/kubernetes").glob("*.yaml"))
    for document in yaml.safe_load_all(path.read_text())
]
COMPOSE = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())


def only(kind, name=""):
    (found,) = (o for o in OBJECTS if o["kind"] == kind and o["metadata"]["name"].endswith(name))
    return found


def flags_in(line):
    name, *arguments = shlex.split(re.search(r"\bhetero ((?:train|serve) .*)", line)[1])
    return get_command(app).commands[name].make_context(name, arguments).params


def values_under(key, tree):
    if isinstance(tree, dict) and key in tree:
        yield tree[key]
    if isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from values_under(key, branch)


def forbid_unknown_fields(schema):
    """Kubernetes would drop a misspelt field without a word."""
    for child in schema.get("properties", {}).values():
        forbid_unknown_fields(child)
    if "items" in schema:
        forbid_unknown_fields(schema["items"])
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


@pytest.mark.parametrize("kind", ["RayCluster", "RayJob"])
def test_ray_objects_fit_their_custom_resource_definitions(kind):
    path = DEFINITIONS / f"ray.io_{kind.lower()}s.yaml"
    if not path.exists():
        pytest.skip("KubeRay's custom resource definitions are not here")
    versions = yaml.load(path.read_text(), yaml.CSafeLoader)["spec"]["versions"]
    (schema,) = (each["schema"]["openAPIV3Schema"] for each in versions if each["name"] == "v1")
    validator = jsonschema.Draft4Validator(forbid_unknown_fields(schema))
    manifest = only(kind)
    assert manifest["apiVersion"] == "ray.io/v1"
    validator.validate(manifest)
    assert not validator.is_valid(manifest | {"spec": manifest["spec"] | {"misspelt": 1}})


@pytest.mark.parametrize(
    "manifest",
    [each for each in OBJECTS if not each["kind"].startswith("Ray")],
    ids=lambda each: f"{each['kind']}-{each['metadata']['name']}",
)
def test_built_in_objects_fit_the_kubernetes_schemas(manifest):
    kubernetes_validate.validate(manifest, "1.34", strict=True)


@pytest.mark.parametrize("server", ["api", "inference"])
def test_objects_name_only_each_other(server):
    cluster, deployment = only("RayCluster"), only("Deployment", server)
    manual = (ROOT / "docs/deployment.md").read_text()
    for reference in values_under("secretKeyRef", OBJECTS):
        assert f"kubectl create secret generic {reference['name']} " in manual
        assert f"--from-literal={reference['key']}=" in manual
    for reference in values_under("secretRef", OBJECTS):
        assert f"kubectl create secret generic {reference['name']} " in manual
    assert cluster["spec"]["authOptions"] == {"mode": "token", "secretName": "hetero"}
    claims = [each for each in OBJECTS if each["kind"] == "PersistentVolumeClaim"]
    assert sorted(values_under("claimName", OBJECTS)) == sorted(
        claim["metadata"]["name"] for claim in claims
    )
    name = cluster["metadata"]["name"]
    assert only("RayJob")["spec"]["clusterSelector"] == {"ray.io/cluster": name}
    assert f"{name}-head-svc:6379" in values_under("value", deployment)
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert only("Service", server)["spec"]["selector"] == labels
    assert next(values_under("readinessProbe", deployment))["httpGet"]["path"] == "/readyz?any=true"


def test_two_servers_with_no_state_serve_what_the_job_has_trained():
    deployment = only("Deployment", "inference")
    served = flags_in(*next(values_under("args", deployment)))
    trained = flags_in(only("RayJob")["spec"]["entrypoint"])
    assert trained["checkpoint"].startswith("s3://")
    assert served["weights"] == f"{trained['checkpoint']}/weights.safetensors"
    assert list(served["specs"]) == [str(trained["spec"])]
    head = only("RayCluster")["spec"]["headGroupSpec"]
    assert next(values_under("secretRef", deployment)) == next(values_under("secretRef", head))
    assert served["read_only"] and served["state_dir"] is None
    assert not list(values_under("claimName", deployment))
    assert deployment["spec"]["replicas"] == 2
    assert deployment["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert only("PodDisruptionBudget")["spec"]["selector"] == deployment["spec"]["selector"]


def test_the_server_of_compose_may_read_what_a_job_has_trained():
    api, head = COMPOSE["services"]["api"], COMPOSE["services"]["head"]
    volume = head["volumes"][0].partition(":")[0]
    assert f"{volume}:{api['environment']['HETERO_ALLOW_FOLDER']}:ro" in api["volumes"]


def test_the_cluster_has_the_installed_ray():
    assert only("RayCluster")["spec"]["rayVersion"] == version("ray")


def test_applying_every_manifest_neither_sets_nor_erases_a_token():
    assert "Secret" not in [manifest["kind"] for manifest in OBJECTS]


@pytest.mark.parametrize(
    "line",
    [
        *next(values_under("args", only("Deployment", "api"))),
        *COMPOSE["services"]["api"]["command"],
        shlex.join(["hetero", *json.loads(dict(instructions_for("cpu"))["CMD"])]),
    ],
    ids=["deployment", "compose", "image"],
)
def test_commands_use_flags_that_exist(line):
    assert Path(flags_in(line)["state_dir"]).is_relative_to("/var/lib/hetero")  # the volume


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_images_are_pinned_copy_what_exists_and_do_not_run_as_root(target):
    instructions = instructions_for(target)
    assert dict(instructions)["USER"] == "1000:1000"
    installs = [rest for _, rest in instructions if "pip install" in rest]
    assert installs
    assert all("-c /opt/source/constraints.txt" in line for line in installs)
    let_through = (ROOT / ".dockerignore").read_text().splitlines()
    for keyword, rest in instructions:
        for source in rest.split()[:-1] if keyword == "COPY" else ():
            assert (ROOT / source).exists()
            assert f"!{source}" in let_through


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_images_have_a_c_compiler_and_the_extras_that_the_examples_need(target):
    steps = "\n".join(rest for keyword, rest in instructions_for(target) if keyword == "RUN")
    assert {"gcc", "libc6-dev"} <= set(re.search(r"apt-get install ([^&]*)", steps)[1].split())
    needed = set(re.findall(r"`\[(\w+)\]` extra", (ROOT / "examples/README.md").read_text()))
    assert set() < needed <= set(re.search(r"/opt/source\[(.*)\]", steps)[1].split(","))


@pytest.fixture
def compose_config():
    for command in (["docker", "compose"], ["docker-compose"]):
        if subprocess.run(f"{shlex.join(command)} version", shell=True).returncode == 0:
            break
    else:
        pytest.skip("neither `docker compose` nor docker-compose is installed")
    command += ["-f", ROOT / "deploy/compose.yaml", "--profile", "gpu", "config", "--format=json"]
    return lambda **tokens: subprocess.run(
        command, env=os.environ | tokens, capture_output=True, text=True
    )


def test_compose_accepts_the_file_and_publishes_on_loopback_only(compose_config):
    result = compose_config(RAY_AUTH_TOKEN="a", HETERO_TOKEN="b")
    assert result.returncode == 0, result.stderr
    services = json.loads(result.stdout)["services"]
    assert set(services) == {"head", "worker", "gpu-worker", "api"}
    assert {service["environment"]["RAY_AUTH_TOKEN"] for service in services.values()} == {"a"}
    assert set(values_under("host_ip", services)) == {"127.0.0.1"}


def test_compose_refuses_to_go_without_a_token(compose_config):
    result = compose_config(RAY_AUTH_TOKEN="a", HETERO_TOKEN="")
    assert result.returncode != 0
    assert "HETERO_TOKEN" in result.stderr
