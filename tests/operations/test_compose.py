import json
import subprocess

from chainstay.dev_server.binary import find_program


def test_the_compose_file_is_valid_with_health_checks_and_ports_on_loopback(pytestconfig):
    command = [find_program("docker-compose", "docker-compose >=2.24", print), "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath))["services"]
    assert services.keys() == {"postgres", "temporal", "ui", "worker"}
    assert all(service["healthcheck"]["test"] for service in services.values())
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
