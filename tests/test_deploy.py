"""What a team runs before and around the product: `deploy/`, `check --offline` and `preview --input`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from kubernetes_validate.utils import latest_version, validate
from ruamel.yaml import YAML

from tests.rig import Rig
from tests.servers import program

DEPLOY = Path(__file__).parents[1] / "deploy"


def test_the_manifests_suit_kubernetes_and_hold_a_project_that_can_be_read(tmp_path):
    rig, manifests = Rig(tmp_path), list(YAML(typ="safe").load_all(DEPLOY / "kubernetes.yaml"))
    for manifest in manifests:
        validate(manifest, latest_version(), strict=True)
        folder = tmp_path / "topics" if manifest["metadata"]["name"].endswith("topics") else tmp_path
        folder.mkdir(exist_ok=True)
        for name, text in manifest.get("data", {}).items():
            (folder / name).write_text(text)
    assert "shop: sink warehouse" in rig.cli("check", "--offline")


def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "ismstream.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace("/opt/ismstream/bin/ismstream", sys.executable))
    done = subprocess.run([program("systemd-analyze"), "verify", unit], capture_output=True, text=True, check=True)
    assert unit.name not in done.stderr


@pytest.fixture
def offline(tmp_path):
    rig = Rig(tmp_path)
    rig.configure(kafka={"bootstrap.servers": "${BROKERS}"}, state="${STATE}", console={"token": "${file:token}"})
    rig.systems(source="${SOURCE}", target="mysql://app:${PASSWORD}@${HOST}:${PORT}/db", files="${FILES}")
    columns = {"id": "seq", "total": "amount * qty", "code": "code", "year": "year(day)"}
    sinks = {"copy": {"where": "region = 'eu'", "columns": columns}, "lake": {"system": "files", "file": "o.csv"}}
    sinks["lake"]["if_exists"] = "append"
    rig.service(source={"mask": {"region": {"constant": "eu"}}}, sinks=sinks)
    return rig


def test_check_offline_needs_no_server_and_no_secret_and_finds_faults(offline):
    assert "${PASSWORD}" in offline.cli("check", "--offline") and "is not set" in offline.cli("check", status=2)
    offline.service(sinks={"copy": {"where": "region = = 1"}, "other": {"handler": "absent:map"}})
    said = offline.cli("check", "--offline", status=1)
    assert "sinks.copy.where" in said and "absent" in said
    offline.service(sinks={"copy": {"system": "nowhere"}})
    assert "has no system nowhere" in offline.cli("check", "--offline", status=2)
    assert not (offline.folder / ".ismstream").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", "seq,region,amount,qty,code,day\n7,us,1.50,2,007,2024-02-01\n"),
        ("rows.csv", "\ufeffSEQ;Region;amount;qty;code;day\r\n\r\n7;us;1.50;2;007;2024-02-01\r\n"),
        ("rows.jsonl", '{"seq": 7, "region": "us", "amount": 1.5, "qty": 2, "code": "007", "day": "2024-02-01"}\n'),
    ],
)
@pytest.mark.parametrize("follow", ["serial", "log"])
def test_preview_maps_the_rows_of_a_file(offline, name, content, follow):
    if follow == "log":
        columns = offline.folder.joinpath("topics/orders.yaml")
        sink = YAML(typ="safe").load(columns)["sinks"]["copy"]
        offline.log_service(source={"mask": {"region": {"constant": "eu"}}}, sinks={"copy": sink})
    (file := offline.folder / name).write_text(content, encoding="utf-8")
    [found] = json.loads(offline.cli("preview", "orders", "--input", file, "--sink", "copy", "--json"))["sinks"]
    values = found["rows"][0]["values"]
    assert values | {"total": float(values["total"])} == {"id": 7, "total": 3, "code": "007", "year": 2024}
