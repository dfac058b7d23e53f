import asyncio
import json
import re
import ssl
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import jsonschema
import pytest
import trustme

from ismstream.console.server import Server
from ismstream.model.errors import WrongCall
from ismstream.supervisor.broker import free_port
from ismstream.supervisor.clusters import configured_cluster
from ismstream.worker.context import Assignment, Context
from tests.file_servers import PASSWORD
from tests.rig import READ_TOKEN, TOKEN, Rig, write_yaml
from tests.servers import program, until

MONITORING = Path(__file__).parents[2] / "monitoring"
MARKUP = "<b>bold"


def client(url, token=None, **options):
    return httpx.Client(
        base_url=url,
        headers={"Authorization": f"Bearer {token}"} if token else {},
        timeout=60,
        trust_env=False,
        **options,
    )


def routes(rig):
    async def registered():
        context = Context(Assignment(rig.project, configured_cluster(rig.project), metrics=str(rig.folder)))
        return [
            (route.method, route.resource.canonical) for route in Server(context, has_console=True).app.router.routes()
        ]

    return asyncio.run(registered())


def test_every_route_is_guarded_and_shows_no_secret(rig, scratch, place):
    source, target, files = scratch("postgresql").make_orders(5), scratch().make_copy(), place("pyftpdlib")
    gone = f"postgresql://nobody:{PASSWORD}@127.0.0.1:9/gone"
    rig.systems(source={"url": source.url, "password": PASSWORD}, target=target, files=files, gone=gone)
    rig.service()
    rig.service("lost", source={"system": "gone"})
    rig.service("marked", source={"table": MARKUP})
    send = {"source": {"system": "files", "settle": "0s"}, "sinks": {"out": {"system": "files", "file": "#name#"}}}
    write_yaml(rig.folder / "topics/send.yaml", {"kind": "batch", **send})
    (files.folder / "in.dat").write_text("data")
    url, found, run = rig.open_console(), routes(rig), rig.start()
    rig.applied(5)
    (rig.folder / f"topics/{MARKUP}.yaml").write_text("")
    stranger, reader, writer = client(url), client(url, READ_TOKEN), client(url, TOKEN)

    elsewhere = Rig(rig.folder.parent / "elsewhere")
    elsewhere.environment |= {"ISMSTREAM_CONSOLE": url, "ISMSTREAM_TOKEN": TOKEN}
    request = ["batch", "run", "send", "--id", "one", "--source-file", "in.dat", "--param", "name=out.dat"]
    assert "job one succeeded" in elsewhere.cli(*request)
    assert files.names() == ["in.dat", "out.dat"]

    until(lambda: len(reader.get("/api/services").json()["services"]) == 5)
    before, seen, description = reader.get("/api/audit").json(), [], reader.get("/api/openapi.json").json()
    assert len(found) > 40
    for method, pattern in found:
        for name in ("orders", "lost", "marked") if "{name}" in pattern else ("",):
            path = pattern.format(name=name, id="one")
            if pattern not in ("/healthz", "/livez", "/readyz", "/sign-in"):
                assert stranger.request(method, path).status_code == 401, path
                assert stranger.request(method, path, headers={"Authorization": "Bearer wrong"}).status_code == 401
            answer = reader.request(method, path)
            seen.append(answer.text)
            if method == "POST" and not pattern.startswith("/sign-"):
                assert answer.status_code == 403, path
            elif method == "GET" and not pattern.endswith(("preview", "stuck-block", "z")):
                assert answer.status_code == 200, answer.text
                assert MARKUP not in answer.text or "html" not in answer.headers["Content-Type"]
            if method != "HEAD" and pattern.startswith("/api/") and pattern != "/api/openapi.json":
                content = description["paths"][pattern][method.lower()]["responses"][str(answer.status_code)]["content"]
                jsonschema.validate(answer.json(), {**content["application/json"]["schema"], **description})
    assert reader.get("/api/audit").json() == before
    assert "&lt;b&gt;bold" in reader.get("/").text
    assert not any(secret in text for text in (*seen, run.log) for secret in (PASSWORD, TOKEN, READ_TOKEN))

    printed, served = (
        json.loads(rig.cli("status", "--json"))["services"],
        reader.get("/api/services").json()["services"],
    )
    assert [list(one) for one in printed] == [list(one) for one in served]
    assert [(one["name"], one["serial"], one["sinks"]) for one in printed] == [
        (one["name"], one["serial"], one["sinks"]) for one in served
    ]

    assert writer.post("/api/services/orders/set-serial", json={"serial": 1}).status_code == 409
    assert writer.post("/api/services/orders/pause").json()["service"]["state"] == "paused"
    for body, status in (
        (b"", 400),
        (b"[", 400),
        (b'{"serial": "x"}', 400),
        (b" " * 70_000, 413),
        (b'{"serial": 4}', 200),
    ):
        assert writer.post("/api/services/orders/set-serial", content=body).status_code == status
    assert writer.post("/api/services/orders/set-serial?serial=4", json={}).status_code == 200
    assert "in both" in writer.post("/api/services/orders/set-serial?serial=3", json={"serial": 4}).json()["error"]
    assert writer.post("/api/services/nothing/pause").status_code == 404

    assert stranger.post("/sign-in", data={"token": TOKEN}, headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
    signed = stranger.post("/sign-in", data={"token": TOKEN, "then": "//elsewhere"})
    assert signed.headers["Location"] == "./" and re.search("HttpOnly.*SameSite=Strict", signed.headers["Set-Cookie"])
    own = {"X-Requested-With": "console"}
    assert writer.post("/api/services/orders/resume", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert stranger.get("/api/services", headers={"Authorization": "Bearer the-proxys-own"}).status_code == 200
    for headers, status in (({}, 403), (own | {"Sec-Fetch-Site": "same-site"}, 403), (own, 200)):
        assert stranger.post("/api/services/orders/resume", headers=headers).status_code == status
    until(lambda: target.count("copy") == 6)

    metrics = reader.get("/metrics").text
    subprocess.run([program("promtool"), "check", "metrics"], input=metrics, text=True, check=True)
    subprocess.run([program("promtool"), "check", "rules", MONITORING / "alerts.yml"], check=True)
    assert 'ismstream_lag_rows{service="lost"}' not in metrics
    assert all(
        f'ismstream_role_rows_total{{role="{role}",service="orders"}}' in metrics
        for role in ("producer", "processor", "sink")
    )
    used = re.findall(r"ismstream_\w+", "".join(file.read_text() for file in MONITORING.iterdir()))
    of_logs = [
        name for name in used if re.match("ismstream_(log|verify)_", name)
    ]  # No service here has samples of these.
    assert [name for name in used if (f"# TYPE {name} " if name in of_logs else f"\n{name}{{") not in metrics] == []
    assert stranger.get("/healthz").json() == {"ok": False, "reasons": ["services that are stuck: 1"]}
    assert stranger.get("/livez").json() == {"ok": True, "reasons": []}


def test_it_stays_up_over_tls_and_says_so_when_kafka_is_down(rig, scratch):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(rig.folder / "console.pem")
    authority.configure_trust(trust := ssl.create_default_context())
    rig.configure(kafka={"bootstrap.servers": "127.0.0.1:9"})
    rig.systems(source=scratch().make_orders(1), target=scratch().make_copy())
    rig.service()
    reader = client(rig.open_console(cert_file="console.pem").replace("http", "https"), READ_TOKEN, verify=trust)
    rig.start().logged("started the console")
    until(lambda: "Kafka is down" in reader.get("/services/orders").text)
    assert "kafka does not answer" in reader.get("/readyz").json()["reasons"]
    assert 'ismstream_up{part="kafka"} 0.0' in reader.get("/metrics").text


def test_a_role_that_runs_alone_has_its_own_metrics_and_fails_its_checks_when_stuck(rig, scratch):
    source, target = scratch().make_orders(5), scratch("postgresql").make_copy()
    rig.configure(state=scratch("postgresql").url)
    rig.systems(source=source, target=target)
    rig.service()
    rig.open_console(stuck_after="1s")
    address = f"127.0.0.1:{free_port()}"
    rig.start("--role", "sink", "--listen", address).logged("started the monitor")
    rig.start("--role", "producer", "--role", "processor")
    reader = client(f"http://{address}", READ_TOKEN)
    until(lambda: 'ismstream_role_rows_total{role="sink",service="orders"} 5.0' in reader.get("/metrics").text)
    assert ('role="producer"' in reader.get("/metrics").text, reader.get("/").status_code) == (False, 404)
    until(lambda: reader.get("/readyz").status_code == 200)
    lock = target.begin("lock table copy")
    source.add_orders(1)
    until(lambda: reader.get("/healthz").status_code == 503)
    lock.execute("commit")
    until(lambda: reader.get("/healthz").status_code == 200)


def test_a_failed_job_and_a_file_that_is_overdue_show_in_the_overview_and_the_metrics(rig, scratch, place):
    rig.systems(inbox=(inbox := place()), target=scratch().make_copy())
    source = {"system": "inbox", "file": "*.csv", "watch": "100ms", "settle": "0s", "due": "0 9 * * *"}
    sinks = {"copy": {"system": "target", "table": "copy"}}
    write_yaml(rig.folder / "topics/feed.yaml", {"kind": "batch", "source": source, "sinks": sinks})
    reader = client(rig.open_console(), READ_TOKEN)
    rig.start().logged("http://")

    def shows(failed, overdue):
        wanted = [
            f'ismstream_{name}{{service="feed"}} {count}.0'
            for name, count in (("failed_jobs", failed), ("file_overdue", overdue))
        ]
        with suppress(httpx.TransportError):
            return all(line in reader.get("/metrics").text for line in wanted)

    def is_on_both_pages(text):
        return all(text in reader.get(path).text for path in ("/", "/services/feed"))

    until(lambda: shows(0, 1) and is_on_both_pages("No file has come"))
    (inbox.folder / "new").write_text("seq\nnone\n")
    (inbox.folder / "new").replace(inbox.folder / "a.csv")
    until(lambda: shows(1, 0) and is_on_both_pages("has failed"))


def test_a_service_whose_sink_role_has_never_run_is_stuck_and_the_pages_say_so(rig, scratch):
    rig.configure(state=scratch("postgresql").url)
    rig.systems(source=scratch().make_orders(5), target=scratch("postgresql").make_copy())
    rig.service()
    reader = client(rig.open_console(stuck_after="1s"), READ_TOKEN)
    rig.start("--role", "producer", "--role", "processor", "--role", "console").logged("started the console")

    def says_so():
        return ["is not getting on" in reader.get(path).text for path in ("/", "/services/orders")]

    until(lambda: says_so() == [True, True])
    assert reader.get("/healthz").status_code == 503
    assert "for the sink role to open the targets" in rig.cli("status")
    rig.start("--role", "sink", "--listen", f"127.0.0.1:{free_port()}")
    until(lambda: says_so() == [False, False] and rig.status()["waiting"] is None)


def test_beyond_loopback_it_needs_a_token(local_rig):
    local_rig.configure(console={"listen": "0.0.0.0:6066"})
    with pytest.raises(WrongCall, match="beyond loopback the console needs a token"):
        assert local_rig.project
