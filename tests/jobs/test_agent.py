import ssl

import httpx
import pytest
import trustme

from ismstream.model.faults import Point
from ismstream.supervisor.broker import free_port
from tests.rig import Rig
from tests.servers import until

TOKEN = "a-token-of-some-length"


@pytest.fixture
def agent(tmp_path):
    made = Rig(tmp_path / "agent")
    yield made
    made.close()


def test_an_agent_relays_between_its_own_systems(depot, agent, place):
    source, target, port, authority = place("pyftpdlib"), place(), free_port(), trustme.CA()
    (source.folder / "a.dat").write_bytes(data := bytes(range(256)) * 20_000)
    (target.folder.parent / "secret").write_text("outside")
    authority.cert_pem.write_to_path(ca_file := str(agent.folder / "ca.pem"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(agent.folder / "agent.pem")
    agent.configure(agent={"listen": f"127.0.0.1:{port}", "token": TOKEN, "cert_file": "agent.pem"})
    agent.systems(source=source, target=target)
    agent.arm(Point.JOB_COPYING, "kill 4")
    agent.start(command="agent").logged("listens")
    url = f"https://127.0.0.1:{port}"

    def link(**settings):
        depot.rig.configure(agents={"near": {"url": url, "token": TOKEN, "ca_file": ca_file, **settings}})

    depot.service(source={"file": "*.dat", "delete": True}, agent="near")
    link(token="another-token-of-some-length")
    assert "refuses the token" in depot.fails().error
    link(ca_file=None)
    assert "certificate of the agent near is not accepted" in depot.fails().error
    link()
    job = depot.fails()
    assert "the agent near does not answer" in job.error
    assert "a.dat" not in target.names()
    agent.start(command="agent").logged("listens")
    depot.retry(job)
    assert (target.files(), source.names()) == ({"a.dat": data}, [])

    depot.service(source={"system": "elsewhere", "file": "*"}, agent="near")
    assert "there is no system elsewhere" in depot.fails().error
    with httpx.Client(base_url=url, verify=ssl.create_default_context(cafile=ca_file)) as http:
        assert http.post("/v1/find", json=["target", "*"]).status_code == 401
        http.headers["Authorization"] = f"Bearer {TOKEN}"
        assert http.post("/v1/close", json=[]).status_code == 404
        assert "cannot be a file's name" in http.post("/v1/find", json=["target", "../secret"]).text
        assert '"result": [[]' in http.post("/v1/find", json=["target", str(target.folder.parent / "secret")]).text
        escape = {"system": "target", "name": "x", "tag": "/../../secret", "if_exists": "fail"}
        assert "not understood" in http.post("/v1/discard", json=[escape]).text
    until(lambda: "not understood" in agent.runs[-1].log)
    assert not any(TOKEN in run.log for run in agent.runs)
    assert not (agent.folder / ".ismstream").exists()
