"""The console as teams deploy it: on two hosts, behind a proxy that ends TLS under a path, and with named users."""

import json
import ssl
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import trustme
from playwright.sync_api import expect

from ismstream.supervisor.broker import free_port
from tests.backfill.conftest import origins  # noqa: F401
from tests.console.operator import look
from tests.console.test_server import client
from tests.rig import TOKEN, write_yaml
from tests.servers import until

ALICE = "the-token-of-alice"


@contextmanager
def tls_proxy(url, prefix, user):
    class Relay(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(f"{prefix}/"):
                return self.send_error(404)
            body, upstream = (
                self.rfile.read(int(self.headers.get("Content-Length", 0))),
                HTTPConnection(urlsplit(url).netloc),
            )
            headers = dict(self.headers) | {"X-Forwarded-Proto": "https", "X-Forwarded-User": user}
            upstream.request(self.command, self.path.removeprefix(prefix), body, headers)
            answer = upstream.getresponse()
            self.send_response_only(answer.status)
            for header in answer.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(answer.read())
            return upstream.close()

        do_POST = do_GET

        def log_message(self, *_):
            pass

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}{prefix}"
        server.shutdown()


def callers(rig):
    return {entry["action"]: entry["caller"] for entry in json.loads(rig.cli("audit", "--json"))["audit"]}


def test_behind_a_proxy_a_named_user_fills_and_repairs_a_mirror(console, rig, scratch, origins):  # noqa: F811
    source, target, page = origins().make_orders(500), scratch("postgresql"), console.page
    rig.systems(source=source, target=target)
    rig.log_service()
    url = rig.open_console(user_header="X-Forwarded-User")
    rig.start()
    until(lambda: rig.status()["serial"])
    rig.log_service(sinks={"copy": {"create": True}, "second": {"create": True, "schema": "second"}})
    with tls_proxy(url, "/tools/ismstream", "carol") as outside:
        console.sign_in(f"{outside}/services/orders")
        assert page.url == f"{outside}/services/orders" and page.context.cookies()[0]["secure"]
        console.shows("carol", "#user")
        expect(page.locator("#tables tbody tr")).to_contain_text(["500"])
        console.shows("The sink second lacks history")
        look(page, "log")
        console.press("Backfill second")
        console.confirm()
        expect(console.effect).to_contain_text("second: gets 500 rows of orders")
        console.confirm()
        expect(console.main).not_to_contain_text("lacks history")
        expect(page.locator("#backfill")).to_have_count(0)
        target.run("delete from second.orders where seq < 4")
        console.press("Verify")
        console.shows("3 missing", "#sink-second")
        console.press("Repair")
        console.confirm()
        expect(console.effect).to_contain_text("gets 3 rows, has 0 corrected and loses 0")
        console.confirm()
        until(lambda: target.orders("second.orders") == source.orders())
        for link in ("Dead letters", "Jobs", "Audit"):
            page.get_by_role("navigation").get_by_role("link", name=link).click()
        console.shows("carol, by console from 127.0.0.1")
        assert [asked for asked in page.asked if not asked.startswith(f"{outside}/")] == []


def test_two_hosts_show_one_service_and_a_sign_out_holds_on_both(console, rig, scratch):
    source, target = scratch("postgresql").make_orders(5), scratch("postgresql").make_copy()
    rig.systems(source=source, target=target)
    rig.configure(state=scratch("postgresql").url)
    rig.service(verify_schedule="0 3 * * *")
    tokens = {"alice": ALICE, "wall": {"token": "the-token-of-the-wall", "read_only": True}}
    first, second = rig.open_console(tokens=tokens, user_header="X-User", trusted_proxies="10.0.0.0/8"), free_port()
    rig.set_clock("2026-01-01T12:00:00")
    runs = [rig.start(), rig.start("--listen", f"127.0.0.1:{second}")]
    second = f"http://127.0.0.1:{second}"
    rig.applied(5)
    for run in runs:
        run.logged("started the console")
    console.sign_in(f"{second}/services/orders", ALICE)
    console.press("Pause")
    until(lambda: client(first, TOKEN).get("/api/services/orders").json()["status"]["state"] == "paused")
    assert client(first, "the-token-of-the-wall").post("/api/services/orders/resume").status_code == 403
    client(first, ALICE).post("/api/services/orders/resume", headers={"X-User": "mallory"}).raise_for_status()
    assert callers(rig) == {"resume": "alice, by api from 127.0.0.1", "pause": "alice, by console from 127.0.0.1"}

    [cookie] = console.page.context.cookies()
    copies = [
        client(url, cookies={f"ismstream_{rig.prefix}_{urlsplit(url).port}": cookie["value"]})
        for url in (first, second)
    ]
    assert [copy.get("/api/services").status_code for copy in copies] == [200, 200]
    console.page.get_by_role("button", name="Sign out").click()
    expect(console.page.get_by_label("Token")).to_be_visible()
    assert [copy.get("/api/services").status_code for copy in copies] == [401, 401]

    target.run("delete from copy where seq < 3")
    rig.set_clock("2026-01-02T03:00:10")
    until(lambda: 'verify_differences{service="orders",sink="copy"} 2.0' in client(first, TOKEN).get("/metrics").text)
    until(lambda: sum(run.log.count("the scheduled verify has found something") for run in runs) == 1)


def test_a_watched_directory_shows_its_arrivals_and_the_token_stays_out_of_the_log(console, rig, scratch, place):
    files = place()
    rig.systems(files=files, target=scratch().make_copy())
    source = {"system": "files", "file": "*.csv", "settle": "0s", "watch": "200ms"}
    sinks = {"copy": {"system": "target", "table": "copy"}}
    write_yaml(rig.folder / "topics/upload.yaml", {"kind": "batch", "source": source, "sinks": sinks})
    (files.folder / "good.csv").write_text("seq,region\n1,eu\n")
    (files.folder / "bad.csv").write_text("seq,region\nmany,eu\n")
    rig.configure(console={"listen": f"127.0.0.1:{(port := free_port())}"})
    (run := rig.start()).logged("started the console")
    token = (rig.folder / ".ismstream/console.token").read_text()
    console.sign_in(f"http://127.0.0.1:{port}/services/upload", token)
    console.shows("loaded", "#arrivals tr:has-text('good.csv')")
    console.shows("'many'", "#arrivals tr:has-text('bad.csv')")
    assert token not in run.log and "console.token" in run.log
