"""Redis with TLS, and Redis Cluster, on loopback."""

import subprocess
from contextlib import ExitStack, contextmanager

import redis

from tests.support.processes import Process, find_free_ports, find_program
from tests.support.servers import wait_until_available
from tests.support.service import wait_until


def create_certificate(directory, host_name):
    """Return the paths of a self-signed certificate, which is its own CA, and of its key."""
    certificate_path, key_path = directory / f"{host_name}.crt", directory / f"{host_name}.key"
    command = [find_program("openssl"), "req", "-x509", "-nodes", "-days", "1", "-newkey", "ec"]
    command += ["-pkeyopt", "ec_paramgen_curve:prime256v1", "-subj", f"/CN={host_name}"]
    command += [
        "-addext",
        f"subjectAltName=DNS:{host_name}",
        "-out",
        certificate_path,
        "-keyout",
        key_path,
    ]
    subprocess.run(command, check=True, capture_output=True)
    return certificate_path, key_path


@contextmanager
def run_redis(directory, *arguments):
    """Yield a client of the server's plain-text port."""
    [port] = find_free_ports(1)
    directory = directory / f"redis-{port}"
    directory.mkdir()
    command = [find_program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    process = Process([*command, *arguments], log_file=directory / "log", cwd=directory).start()
    try:
        with redis.Redis("127.0.0.1", port) as client:
            wait_until_available(client.ping, redis.ConnectionError)
            yield client
    finally:
        process.close()


@contextmanager
def run_tls_redis(directory, host_name):
    """Yield the URL of a localhost server with a certificate for `host_name`, and the CA path."""
    certificate_path, key_path = create_certificate(directory, host_name)
    [port] = find_free_ports(1)
    arguments = [
        "--tls-port",
        port,
        "--tls-cert-file",
        certificate_path,
        "--tls-key-file",
        key_path,
    ]
    with run_redis(directory, *arguments, "--tls-auth-clients", "no"):
        yield f"rediss://localhost:{port}/0", certificate_path


@contextmanager
def run_redis_cluster(directory, slot_ranges):
    """Yield a client for each node. A node whose slot range is None starts with no slots."""
    with ExitStack() as stack:
        nodes = []
        for slot_range in slot_ranges:
            [bus_port] = find_free_ports(1)
            arguments = ["--cluster-enabled", "yes", "--cluster-port", bus_port]
            arguments += ["--cluster-node-timeout", 3000, "--repl-diskless-sync-delay", 0]
            node = stack.enter_context(run_redis(directory, *arguments))
            if slot_range:
                node.execute_command("CLUSTER", "ADDSLOTSRANGE", *slot_range)
            for peer in nodes:
                peer.execute_command("CLUSTER", "MEET", "127.0.0.1", get_port(node), bus_port)
            nodes.append(node)
        wait_until(lambda: all(node.cluster("INFO")["cluster_state"] == "ok" for node in nodes))
        yield nodes


def get_port(client):
    return client.get_connection_kwargs()["port"]
