"""Places for files: a folder, and real FTP and SSH servers on loopback that serve one."""

import json
import os
import pwd
import shutil
import socket
import subprocess
import sys
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session
import trustme

from ismstream.supervisor.broker import free_port
from tests.servers import Process, Server, from_conda_forge, program

PASSWORD = "s3cret-word"


class Place:
    """A directory of a test's own: `folder` is where it is on this host, and `system` how the product reaches it."""

    def __init__(self, folder, url, server=None, **options):
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
        self.folder, self.server, self.system = folder, server, {"url": url, **options}

    @classmethod
    def local(cls, folder):
        return cls(folder, f"file://{folder}")

    def using(self, **options):
        self.system |= options
        return self

    def names(self):
        """Temporary files too."""
        return sorted(str(file.relative_to(self.folder)) for file in self.folder.rglob("*") if file.is_file())

    def files(self):
        return {name: (self.folder / name).read_bytes() for name in self.names()}


class FileServer(Server):
    scheme, user = "ftp", "ism"

    def __init__(self, user=None):
        self.port, self.host = free_port(), Process(user)
        self.host.folder.chmod(0o755)
        self.root, self.options = self.host.folder / "root", {"password": PASSWORD}
        self.root.mkdir()

    def answers(self):
        assert self.host.process.poll() is None, (self.host.folder / "log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 1):
            return True
        return False

    def place(self, **options):
        name = f"d{uuid.uuid4().hex[:8]}"
        url = f"{self.scheme}://{self.user}@127.0.0.1:{self.port}{self.remote(name)}"
        return Place(self.root / name, url, self, **{**self.options, "attempt_pause": "10ms", **options})

    def remote(self, name):
        return f"/{name}"

    def certify(self):
        authority, folder = trustme.CA(), self.host.folder
        authority.cert_pem.write_to_path(folder / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        self.scheme, self.options["ca_file"] = "ftps", str(folder / "ca.pem")
        return folder / "server.pem"


_PYFTPDLIB = """
import logging, os, sys
from pyftpdlib import authorizers, handlers, servers
root, port, password, certificate, encoding, *without = sys.argv[1:]
handler = handlers.TLS_FTPHandler if certificate else handlers.FTPHandler
handler.certfile, handler.encoding, handler.auth_failed_timeout = certificate, encoding, 0
handler.tls_control_required = handler.tls_data_required = True
handler.proto_cmds = {name: rule for name, rule in handler.proto_cmds.items() if name not in without}
def size(self, path, own=handler.ftp_SIZE):
    # A file of this name beside it makes SIZE fail, once or for good.
    once, always = (os.path.join(os.path.dirname(path), f"size-fails-{when}") for when in ("once", "always"))
    if os.path.exists(path) and (os.path.exists(always) or (os.path.exists(once) and not os.remove(once))):
        return self.respond("550 No such file or directory.")
    own(self, path)
handler.ftp_SIZE = size
handler.authorizer = authorizers.DummyAuthorizer()
handler.authorizer.add_user("ism", password, root, "elradfmwMT")
logging.basicConfig(level=logging.ERROR)
servers.FTPServer(("127.0.0.1", int(port)), handler).serve_forever()
"""


class Pyftpdlib(FileServer):
    def __init__(self, *, tls=False, encoding="utf-8", without=()):
        super().__init__()
        arguments = [self.root, self.port, PASSWORD, self.certify() if tls else "", encoding, *without]
        self.host.command = [sys.executable, "-c", _PYFTPDLIB, *map(str, arguments)]


class Vsftpd(FileServer):
    """Without root's rights it knows no user but the anonymous one, and shows the host's own paths."""

    user = "ftp"

    def __init__(self, *, tls=False, **settings):
        super().__init__("nobody")
        allowed = (
            "listen run_as_launching_user anonymous_enable write_enable anon_upload_enable anon_mkdir_write_enable "
            "anon_other_write_enable"
        )
        settings = dict.fromkeys(allowed.split(), "YES") | settings
        settings |= {"listen_address": "127.0.0.1", "listen_port": self.port, "anon_root": self.root}
        settings |= {"anon_world_readable_only": "NO", "anon_umask": "022", "seccomp_sandbox": "NO"}
        if tls:  # It then insists that data connections resume the TLS session.
            secure = "ssl_enable allow_anon_ssl force_anon_data_ssl force_anon_logins_ssl"
            settings |= dict.fromkeys(secure.split(), "YES") | {"rsa_cert_file": self.certify()}
        file = self.host.folder / "vsftpd.conf"
        file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        if self.host.user:
            shutil.chown(file, self.host.user)
        self.host.command = [program("vsftpd"), str(file)]

    def remote(self, name):
        return f"{self.root}/{name}"


class OpenSsh(FileServer):
    scheme, user = "sftp", pwd.getpwuid(os.geteuid()).pw_name

    def __init__(self, forbidden=""):
        super().__init__()
        folder = self.host.folder
        for key in ("host", "user"):
            subprocess.run([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        self.options = {"key_file": str(folder / "user"), "host_key": (folder / "host.pub").read_text()}
        settings = {
            "ListenAddress": f"127.0.0.1:{self.port}", "HostKey": folder / "host", "PidFile": "none",
            "AuthorizedKeysFile": folder / "user.pub", "StrictModes": "no",
            "UsePAM": "no" if os.geteuid() else "yes",
            "PasswordAuthentication": "no", "KbdInteractiveAuthentication": "no",
            "Subsystem": f"sftp internal-sftp {forbidden and f'-P {forbidden}'}",
            "SetEnv": f"HOME={folder}",
        }  # fmt: skip
        (folder / "sshd.conf").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        self.host.command = [program("sshd"), "-D", "-e", "-f", str(folder / "sshd.conf")]

    remote = Vsftpd.remote


class Bucket(Place):
    def __init__(self, server, name):
        self.server, self.name, self.client = server, name, server.client
        self.system = {"url": f"s3://{server.bucket}/{name}", "options": dict(server.options), "attempt_pause": "10ms"}

    def save(self, name, data):
        self.client.put_object(Bucket=self.server.bucket, Key=f"{self.name}/{name}", Body=data)

    def take(self, name):
        self.client.delete_object(Bucket=self.server.bucket, Key=f"{self.name}/{name}")

    def names(self):
        listed = self.client.list_objects_v2(Bucket=self.server.bucket, Prefix=f"{self.name}/").get("Contents", ())
        return sorted(one["Key"].removeprefix(f"{self.name}/") for one in listed)

    def files(self):
        get = partial(self.client.get_object, Bucket=self.server.bucket)
        return {name: get(Key=f"{self.name}/{name}")["Body"].read() for name in self.names()}


class SeaweedFs(Server):
    bucket = "tests"

    def __init__(self):
        weed, self.host = from_conda_forge("seaweedfs-4") / "weed", Process(None)
        ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        self.port = ports["s3.port"]
        user = {"name": "ism", "credentials": [{"accessKey": "ism", "secretKey": PASSWORD}], "actions": ["Admin"]}
        (self.host.folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        self.host.command = [
            *(weed, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *(
                "-master.peers=none",
                "-master.electionTimeout=200ms",
                "-master.volumeSizeLimitMB=1024",
                "-volume.max=20",
            ),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        endpoint = f"http://127.0.0.1:{self.port}"
        self.options = {
            "endpoint": endpoint,
            "region": "us-east-1",
            "access_key_id": "ism",
            "secret_access_key": PASSWORD,
        }
        once = botocore.config.Config(retries={"max_attempts": 0})
        self.client = botocore.session.get_session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=endpoint,
            aws_access_key_id="ism",
            aws_secret_access_key=PASSWORD,
            config=once,
        )

    def answers(self):
        assert self.host.process.poll() is None, (self.host.folder / "log").read_text()
        with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=self.bucket)
            return self.client.put_object(Bucket=self.bucket, Key="ready", Body=bytes(2**16))
        return False

    def place(self):
        return Bucket(self, f"d{uuid.uuid4().hex[:8]}")
