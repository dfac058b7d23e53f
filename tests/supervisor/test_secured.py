"""A broker that wants TLS, a login or a client certificate, and the documented ACLs."""

import shutil
import tempfile
from pathlib import Path

import pytest
import trustme
from confluent_kafka import admin
from cryptography.hazmat.primitives import serialization

from ismstream.supervisor.broker import free_port
from tests.rig import Rig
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


@pytest.fixture
def secured():
    folder, authority, kafka = Path(tempfile.mkdtemp(prefix="ismstream-test-")), trustme.CA(), Kafka()
    sasl, ssl, controller = (f"127.0.0.1:{free_port()}" for _ in range(3))
    (folder / "ca.pem").write_bytes(authority.cert_pem.bytes())
    (folder / "broker.pem").write_bytes(pem(authority.issue_cert("127.0.0.1")))
    (folder / "client.pem").write_bytes(pem(authority.issue_cert("app", common_name="app")))
    (folder / "password").write_text(PASSWORD + "\n")
    login = "org.apache.kafka.common.security"
    plain = f'{login}.plain.PlainLoginModule required user_app="{PASSWORD}";'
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
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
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
        yield folder, sasl, ssl
    shutil.rmtree(folder)


def test_rows_travel_with_each_kind_of_login_and_a_wrong_one_fails_at_once(secured, scratch, tmp_path):
    (folder, sasl, ssl), rig = secured, Rig(tmp_path / "project")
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

    rig.configure(kafka=plain | {"sasl.password": "not-the-password"})
    run = rig.start()
    assert until(lambda: run.process.poll()) == 1
    assert "Invalid username or password" in run.log and "Check the sasl properties" in run.log
    assert "retrying" not in run.log and "not-the-password" not in run.log
    rig.configure(kafka={key: value for key, value in plain.items() if key not in trust})
    assert "certificate verify failed" in rig.cli("check", status=1)
    rig.close()
