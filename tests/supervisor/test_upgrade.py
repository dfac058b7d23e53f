"""What the first release offered and stored still works."""

import json
import re
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from ismstream.kafka.topics import Topics
from ismstream.model.faults import Point
from tests.release import ROOT, unpack_release
from tests.rig import Writer, write_yaml
from tests.servers import until

# Prints each command's flags, the config keys, the routes with their JSON fields, and the public Python names.
INTERFACE = """
import inspect, json, typer
from ismstream import block, errors
from ismstream.cli.main import app
from ismstream.config.schema import project_schema, topic_schema
from ismstream.console.openapi import openapi
from ismstream.files.stores import store

def flags(command, path):
    yield from (f"{path} {flag}" for parameter in command.params for flag in parameter.opts if flag[0] == "-")
    for name, inner in getattr(command, "commands", {}).items():
        yield from (f"{path} {name}", *flags(inner, f"{path} {name}"))

def fields(schema):
    if isinstance(schema, dict):
        yield from schema.get("properties", ())
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from fields(inner)

def names(module):
    for name, value in vars(module).items():
        if name[0] != "_" and (name.isupper() or getattr(value, "__module__", "").startswith("ismstream")):
            if name.isupper() or name in getattr(module, "__all__", ()) or value.__module__ == module.__name__:
                yield name
                yield from (f"{name}.{inner}" for inner in dir(value) if inspect.isclass(value) and inner[0] != "_")

api, configs = openapi(), {**topic_schema()["$defs"], **project_schema()["$defs"]}
print(json.dumps([
    *flags(typer.main.get_command(app), "ismstream"),
    *(f"key {section}.{key}" for section, schema in configs.items() for key in fields(schema)),
    *(f"key {key}" for schema in (topic_schema(), project_schema()) for key in fields(schema)),
    *(f"{method} {path}" for path, methods in api["paths"].items() for method in methods),
    *(f"field {key}" for key in fields(api)),
    *(f"{module.__name__}.{name}" for module in (block, errors, store) for name in names(module)),
]))
"""


@pytest.fixture
def released(tmp_path):
    return unpack_release(tmp_path / "released")


def interface(tree):
    found = json.loads(subprocess.check_output([sys.executable, "-c", INTERFACE], cwd=tree))
    code = "".join(
        file.read_text() for name in ("monitoring", "metrics") for file in tree.glob(f"ismstream/**/{name}.py")
    )
    return {*found, *re.findall(r'"(ismstream_\w+)"', code), *re.findall(r'^    "(\w+)": \(?"', code, re.MULTILINE)}


def test_every_flag_key_route_field_metric_and_import_is_still_there(released):
    before = interface(released)
    assert {"ismstream run --until-idle", "key Sink.where", "ismstream_up", "ismstream.block.Block.decode"} < before
    assert before - interface(ROOT) == set()


def test_a_project_that_was_killed_in_mid_stream_goes_on(rig, scratch, place, kafka, released, tmp_path):
    source, folder, topic = scratch("postgresql").make_orders(50), place(), f"{rig.prefix}-out"
    first, second, loaded = (scratch(dialect).make_copy() for dialect in ("postgresql", "mysql", "postgresql"))
    rig.systems(source=source, target=first, second=second, folder=folder, loaded=loaded)
    file = {"system": "folder", "file": "a.csv", "if_exists": "append"}
    sinks = {"copy": {}, "second": {"system": "second"}, "file": file, "out": {"topic": topic}}
    rig.service(source={"fetch_count": 10}, sinks=sinks, commit={"rollback": "failed_rows"})
    first.run("alter table copy add constraint no_seven check (seq <> 7)")
    ten = {"system": "source", "query": "select * from orders where seq <= 10 order by seq", "fetch_count": 1}
    write_yaml(
        rig.folder / "topics/load.yaml",
        {"kind": "batch", "source": ten, "sinks": {"out": {"system": "loaded", "table": "copy"}}},
    )
    loaded.run("create unique index on copy (seq)")
    blocker = loaded.begin("insert into copy (seq) values (4)")

    def old(*arguments):
        return subprocess.Popen(rig.command(*arguments), cwd=released, env=rig.environment, stderr=log)

    with (tmp_path / "released.log").open("wb") as log:
        assert old("batch", "run", "load", "--id", "half", "--no-wait").wait() == 0
        run, children = old("run"), []
        try:
            until(lambda: (loaded.count("copy"), second.count("copy")) == (3, 49))
            children = psutil.Process(run.pid).children(recursive=True)
            rig.arm(Point.DECIDED, "stop 3")
            with Writer(source):
                rig.fired(Point.DECIDED)
                topics, names = Topics(kafka.cluster), [f"{rig.prefix}.orders.{end}" for end in ("routed", "source")]
                for name in names:  # Blocks gather on the routed topic, and then on the source topic.
                    end = topics.bounds(name, 0)[1]
                    until(lambda name=name, end=end: topics.bounds(name, 0)[1] > end + 2)
                    next(child for child in children if "ismstream processor" in child.cmdline()).suspend()
        finally:
            for process in (run, *children):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            run.wait()
    assert first.column("select distinct format from ismstream_checkpoint") == [1]
    assert first.count("copy") > second.count("copy")

    blocker.execute("rollback")
    first.run("alter table copy drop constraint no_seven")
    assert "no_seven" in rig.cli("dead-letters", "list", "orders")
    rig.deliver()
    assert first.copied() == second.copied() == [row for row in source.orders() if row[0] != 7]
    rig.cli("dead-letters", "replay", "orders")
    rig.deliver()
    assert sorted(first.copied()) == sorted(second.copied()) == source.orders()
    assert len(folder.files()["a.csv"].splitlines()) - 1 == len(kafka.records(topic)) == source.count("orders")
    assert rig.cli("verify", "orders").count("equal") == 2
    assert loaded.copied() == source.orders()[:10]
    assert json.loads(rig.cli("batch", "show", "half", "--json"))["state"] == "succeeded"
