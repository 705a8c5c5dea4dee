"""The Docker files against what they depend on. Nothing here builds or starts a container."""

import tomllib
from pathlib import Path

import yaml
from pydantic import ByteSize, TypeAdapter

from flows.config import load_settings

ROOT = Path(__file__).parents[1]
SERVICES = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]


def test_the_image_gets_all_that_the_package_is_built_from():
    lines = (ROOT / "docker/Dockerfile").read_text().splitlines()
    copied = {word.rstrip("/") for line in lines if line.startswith("COPY") for word in line.split()[1:-1]}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = [*wheel["packages"], *wheel["force-include"], project["project"]["readme"], "constraints.txt"]
    assert {Path(name).parts[0] for name in needed} <= copied
    assert all((ROOT / name).exists() for name in copied)


def test_ports_are_published_on_loopback_only():
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert {port.split(":")[0] for port in ports} == {"127.0.0.1"}


def test_prefect_does_not_start_without_a_password():
    password = SERVICES["prefect"]["environment"]["PREFECT_SERVER_API_AUTH_STRING"]
    assert password.startswith("${PREFECT_API_AUTH_STRING:?")
    assert SERVICES["pipeline"]["environment"]["PREFECT_API_AUTH_STRING"] == password


def test_shared_memory_holds_kimis_handover_with_room_to_spare():
    size = TypeAdapter(ByteSize).validate_python(SERVICES["pipeline"]["shm_size"])
    assert size >= 1.5 * load_settings(["+model=kimi_k25"]).engine.handover_size
