import json
import subprocess

import pytest

from chainstay.dev_server.binary import find_program

JOBS = {"schema", "namespace"}


@pytest.fixture(scope="module")
def services(pytestconfig):
    command = [find_program("docker-compose", "docker-compose >=2.24", print), "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath))["services"]


def test_the_compose_file_is_valid_with_health_checks_and_ports_on_loopback(services):
    assert services.keys() == {"postgres", "temporal", "ui", "worker", *JOBS}
    assert all(service["healthcheck"]["test"] for name, service in services.items() if name not in JOBS)
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}


def test_the_worker_serves_the_console_on_a_published_port(services):
    *command, address = services["worker"]["command"]
    assert command == ["chainstay", "worker", "--web"]
    assert address in [f"0.0.0.0:{port['target']}" for port in services["worker"]["ports"]]


def test_the_server_and_its_tools_are_of_one_version_and_each_job_is_waited_for(services):
    version = services["temporal"]["image"].removeprefix("temporalio/server:")
    assert {services[job]["image"] for job in JOBS} == {f"temporalio/admin-tools:{version}"}
    awaited = [services[name]["depends_on"][job] for name, job in (("temporal", "schema"), ("worker", "namespace"))]
    assert {each["condition"] for each in awaited} == {"service_completed_successfully"}
