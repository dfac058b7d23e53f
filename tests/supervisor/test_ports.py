import socket
import subprocess
import sys

from ismstream.supervisor.broker import free_port, reserve


def test_a_chosen_port_is_left_to_its_server():
    port = free_port()
    assert not reserve(port)
    asking = f"from ismstream.supervisor.broker import reserve; print(reserve({port}))"
    assert subprocess.check_output([sys.executable, "-c", asking], text=True) == "False\n"
    with socket.create_server(("127.0.0.1", port)) as server:
        assert server.getsockname()[1] == port
