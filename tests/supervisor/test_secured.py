"""A broker that wants TLS, a login or a client certificate, and the documented ACLs."""

import argparse
import asyncio
import base64
import json
import os
import re
import shlex
import shutil
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import trustme
from confluent_kafka import admin
from cryptography.hazmat.primitives import serialization

from ismstream.config.kafka import check_properties
from ismstream.kafka.cluster import Cluster
from ismstream.processors.overrides import credentials
from ismstream.supervisor.broker import free_port
from tests.console.test_server import client as console_client
from tests.rig import TOKEN, Rig
from tests.servers import Kafka, LocalKafka, until

PASSWORD = "kafka-s3cret"
RIGHTS = {
    "TOPIC": ("CREATE", "DESCRIBE", "DESCRIBE_CONFIGS", "ALTER", "ALTER_CONFIGS", "READ", "WRITE"),
    "GROUP": ("READ",),
    "TRANSACTIONAL_ID": ("WRITE",),
}


def pem(certificate):
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    plain = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return plain + certificate.cert_chain_pems[0].bytes()


@pytest.fixture(scope="module")
def secured():
    """It is a managed cluster too: messages have 1 MB at most, and its user `guest` may make no topic."""
    folder, authority, kafka = Path(tempfile.mkdtemp(prefix="ismstream-test-")), trustme.CA(), Kafka()
    sasl, ssl, controller = (f"127.0.0.1:{free_port()}" for _ in range(3))
    (folder / "ca.pem").write_bytes(authority.cert_pem.bytes())
    (folder / "broker.pem").write_bytes(pem(authority.issue_cert("127.0.0.1")))
    (folder / "client.pem").write_bytes(pem(authority.issue_cert("app", common_name="app")))
    (folder / "password").write_text(PASSWORD + "\n")
    login = "org.apache.kafka.common.security"
    plain = f'{login}.plain.PlainLoginModule required user_app="{PASSWORD}" user_guest="{PASSWORD}";'
    settings = {
        "controller.quorum.voters": f"1@{controller}",
        "listeners": f"PLAINTEXT://{kafka.address},CONTROLLER://{controller},SASL_SSL://{sasl},SSL://{ssl}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "broker.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": folder / "ca.pem",
        "listener.name.ssl.ssl.client.auth": "required",
        "ssl.principal.mapping.rules": "RULE:.*CN=([^,]*).*/$1/",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": f"{login}.oauthbearer.OAuthBearerLoginModule required;",
        "listener.name.sasl_ssl.oauthbearer.connections.max.reauth.ms": 4000,
        "message.max.bytes": 2**20,
        "listener.name.sasl_ssl.plain.sasl.jaas.config": plain,
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": f"{login}.scram.ScramLoginModule required;",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }
    kafka.host = LocalKafka(kafka.port, settings)
    with kafka:
        client = kafka.cluster.admin()
        scram = admin.ScramCredentialInfo(admin.ScramMechanism.SCRAM_SHA_512, 4096)
        acls = [
            admin.AclBinding(kind, "secured.", "PREFIXED", "User:app", "*", right, "ALLOW")
            for kind, rights in RIGHTS.items()
            for right in rights
        ]
        users = client.alter_user_scram_credentials(
            [admin.UserScramCredentialUpsertion("app", scram, PASSWORD.encode())]
        )
        for future in [*users.values(), *client.create_acls(acls).values()]:
            future.result()
        yield folder, sasl, ssl, kafka
    shutil.rmtree(folder)


def test_rows_travel_with_each_kind_of_login_and_a_wrong_one_fails_at_once(secured, scratch, tmp_path):
    (folder, sasl, ssl, _), rig = secured, Rig(tmp_path / "project")
    source, target = scratch().make_orders(), scratch().make_copy()
    trust = {"ssl.ca.location": str(folder / "ca.pem")}
    plain = {"bootstrap.servers": sasl, "security.protocol": "SASL_SSL", "sasl.mechanism": "PLAIN", **trust}
    plain |= {"sasl.username": "app", "sasl.password": f"${{file:{folder / 'password'}}}"}
    certified = {"bootstrap.servers": ssl, "security.protocol": "SSL", **trust}
    certified |= dict.fromkeys(("ssl.certificate.location", "ssl.key.location"), str(folder / "client.pem"))
    rig.configure(prefix="secured")
    rig.systems(source=source, target=target)
    rig.service(sinks={"copy": {}, "records": {"topic": "secured.records"}})
    for properties in (plain, plain | {"sasl.mechanism": "SCRAM-SHA-512"}, certified):
        source.add_orders(10)
        rig.configure(kafka=properties)
        assert PASSWORD not in rig.deliver()
        assert target.copied() == source.orders()

    rig.configure(kafka=plain)
    console, run = console_client(rig.open_console(), TOKEN), rig.start()
    run.logged("started the console")
    until(lambda: console.get("/readyz").status_code == 200)
    until(lambda: all(hop["partitions"] for hop in console.get("/api/services/orders").json()["hops"]))
    assert PASSWORD not in "".join(console.get(path).text for path in ("/", "/services/orders", "/metrics"))
    assert run.stop() == 0

    rig.configure(kafka=plain | {"sasl.password": "not-the-password"})
    run = rig.start()
    assert until(lambda: run.process.poll()) == 1
    assert "Invalid username or password" in run.log and "Check the sasl properties" in run.log
    assert "retrying" not in run.log and "not-the-password" not in run.log
    rig.configure(kafka={key: value for key, value in plain.items() if key not in trust})
    assert "certificate verify failed" in rig.cli("check", status=1)
    rig.close()


def login(secured, user):
    own = {"sasl.mechanism": "PLAIN", "sasl.username": user, "sasl.password": PASSWORD} if user else {}
    return {
        "bootstrap.servers": secured[1],
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": str(secured[0] / "ca.pem"),
        **own,
    }


def provide(kafka, script, user):
    """Does what the commands of Kafka's tools in a script would."""
    parser, client = argparse.ArgumentParser(), kafka.cluster.admin()
    for option in ("topic", "group", "transactional-id", "resource-pattern-type", "partitions"):
        parser.add_argument(f"--{option}")
    for option in ("operation", "config"):
        parser.add_argument(f"--{option}", action="append", default=[])
    for tool, *words in filter(None, (shlex.split(line, comments=True) for line in script.splitlines())):
        given = parser.parse_known_args(words)[0]
        if tool == "kafka-topics.sh":
            kafka.topics.create(
                given.topic, int(given.partitions or 1), 1, dict(one.split("=") for one in given.config)
            )
            continue
        kind = next(kind for kind in ("topic", "group", "transactional_id") if getattr(given, kind))
        resource = (kind.upper(), getattr(given, kind), (given.resource_pattern_type or "literal").upper())
        rights = (re.sub("(?<=.)(?=[A-Z])", "_", one).upper() for one in given.operation)
        for future in client.create_acls(
            [admin.AclBinding(*resource, f"User:{user}", "*", right, "ALLOW") for right in rights]
        ).values():
            future.result()


def test_rows_of_2_mb_pass_a_cluster_that_caps_messages_and_makes_no_topics(secured, scratch, tmp_path):
    rig, kafka, source, target = Rig(tmp_path / "project"), secured[3], scratch(), scratch()
    source.run("create table orders (seq integer primary key, data blob)")
    rig.configure(kafka=login(secured, "guest"))
    rig.systems(source=source, target=target)
    rig.service(
        sinks={"copy": {"create": True}, "events": {"topic": "sizes", "format": "raw", "value": "octet_length(data)"}}
    )
    assert "`ismstream ddl --kafka`" in rig.deliver(status=1)
    provide(kafka, script := rig.cli("ddl", "--kafka"), "guest")
    assert PASSWORD not in script and "Create" not in script and "Alter" not in script
    client = kafka.cluster.admin()
    for turn in range(2):
        source.insert("orders", [(3 * turn + n, os.urandom(2 * 2**20)) for n in (1, 2, 3)])
        rig.deliver()
        assert target.run("select * from copy") == source.run("select * from orders")
        # From now on it cannot ask for the limit, and learns it from the broker's refusals.
        hidden = admin.AclBinding("TOPIC", rig.prefix, "PREFIXED", "User:guest", "*", "DESCRIBE_CONFIGS", "DENY")
        client.create_acls([hidden])[hidden].result()
    assert kafka.records("sizes") == [(None, b"2097152")] * 6
    assert '"seq": 6' in rig.cli("tail", "orders", "-n", 1, "--json")
    rig.close()


@contextmanager
def token_endpoint(seconds):
    """Gives unsigned tokens for `app`, which Kafka's own default validator takes. Also gives a list of them."""
    given = []

    def part(**claims):
        return base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            form = self.rfile.read(int(self.headers["Content-Length"]))
            is_known = self.headers["Authorization"] == "Basic " + base64.b64encode(f"app:{PASSWORD}".encode()).decode()
            given.append(f"{part(alg='none')}.{part(sub='app', iat=time.time(), exp=time.time() + seconds)}.")
            self.send_response(200 if is_known and b"scope=kafka" in form else 401)
            self.end_headers()
            self.wfile.write(
                json.dumps({"access_token": given[-1], "expires_in": seconds} if is_known else {}).encode()
            )

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/token", given
        server.shutdown()


def test_every_client_logs_in_with_tokens_and_renews_them(secured, scratch, tmp_path):
    rig, source, target = Rig(tmp_path / "project"), scratch().make_orders(5), scratch().make_copy()
    with token_endpoint(6) as (url, tokens):
        own = {
            "method": "oidc",
            "token.endpoint.url": url,
            "client.id": "app",
            "client.secret": PASSWORD,
            "scope": "kafka",
        }
        oauth = (
            login(secured, None)
            | {"sasl.mechanism": "OAUTHBEARER"}
            | {f"sasl.oauthbearer.{key}": one for key, one in own.items()}
        )
        rig.configure(prefix="secured.oauth", kafka=oauth | {"sasl.oauthbearer.client.secret": "wrong"})
        rig.systems(source=source, target=target)
        rig.service(sinks={"copy": {}, "records": {"topic": "secured.oauth.records"}})
        assert "gives no token, and the status 401" in rig.cli("check", status=1)
        rig.configure(kafka=oauth)
        run = rig.start()
        rig.applied(5)
        time.sleep(9)  # Every token so far has expired by then.
        source.add_orders(5)
        rig.service("more", sinks={"records": {"topic": "secured.oauth.more"}})
        rig.applied(10)
        rig.applied(10, "more")
        assert run.stop() == 0 and target.copied() == source.orders()
    assert not any(secret in run.log for secret in (PASSWORD, *tokens)) and "ended" not in run.log
    rig.close()


def test_a_token_for_msk_is_signed_for_the_clusters_region(monkeypatch):
    for name, value in {
        "ACCESS_KEY_ID": "AKIDEXAMPLE",
        "SECRET_ACCESS_KEY": "x",
        "EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    properties = {
        "bootstrap.servers": "b-1.shop.x.c2.kafka.eu-west-1.amazonaws.com:9098",
        "sasl.mechanism": "AWS_MSK_IAM",
    }
    properties["security.protocol"] = "SASL_SSL"
    assert not list(check_properties(properties))
    token = asyncio.run(credentials(properties).oauth_cb.token())
    signed = base64.urlsafe_b64decode(token + "===").decode()
    assert (
        signed.startswith("https://kafka.eu-west-1.amazonaws.com/?Action=kafka-cluster%3AConnect")
        and "AKIDEXAMPLE" in signed
    )
    given = Cluster("p", properties)._client(dict, {}, {})
    assert (given["sasl.mechanism"], given["oauth_cb"]("")[0]) == ("OAUTHBEARER", token)
