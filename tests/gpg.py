"""GnuPG as the partner who sends and receives files."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.servers import program, unless_quick

PASSPHRASE = "open-sesame-7"


class Gpg:
    """It has the keys of `us`, of the `bank` and of a `stranger`."""

    def __enter__(self):
        unless_quick()
        self.home = Path(tempfile.mkdtemp(prefix="ismstream-gpg-"))
        (self.home / "gpg-agent.conf").write_text("s2k-count 65536\n")
        for name, algorithm in {"us": "future-default", "bank": "default", "stranger": "future-default"}.items():
            self.run("--quick-generate-key", f"{name}@example.com", algorithm, "default", "never")
            (self.home / f"{name}.pub").write_bytes(self.run("--export", f"{name}@"))
        (self.home / "us.key").write_bytes(self.run("--armor", "--export-secret-keys", "us@"))
        self.keys = {
            "secret_key": f"{self.home}/us.key",
            "passphrase": PASSPHRASE,
            "public_key": f"{self.home}/bank.pub",
        }
        return self

    def __exit__(self, *_):
        subprocess.run([program("gpgconf"), "--homedir", self.home, "--kill", "all"], check=True)
        shutil.rmtree(self.home, ignore_errors=True)

    def call(self, *arguments, data=b""):
        options = ["--homedir", self.home, "--batch", "--pinentry-mode", "loopback", "--passphrase", PASSPHRASE]
        done = subprocess.run([program("gpg"), *options, *arguments], input=data, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done

    def run(self, *arguments, data=b""):
        return self.call(*arguments, data=data).stdout

    def send(self, data, *options, signer="bank", to="us"):
        signing = ["--sign", "--local-user", f"{signer}@"] if signer else []
        return self.run(*signing, *(["--encrypt", "--recipient", f"{to}@"] if to else []), *options, data=data)

    def receive(self, message):
        """Only with our signature."""
        done = self.call("--decrypt", data=message)
        assert b'Good signature from "us@example.com"' in done.stderr
        return done.stdout
