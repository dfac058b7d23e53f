"""The configs that the manual shows load, and the published schemas take them."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import typer
from ruamel.yaml import YAML

from ismstream.cli.main import app
from ismstream.config.document import Document
from ismstream.config.loader import MODELS
from ismstream.config.project import Settings
from ismstream.config.reference import reference
from ismstream.config.schema import project_schema, topic_schema

ROOT = Path(__file__).parents[2]
SHOWN = [
    pytest.param(text, id=f"{page.name} {text.splitlines()[0]}")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for text in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("text", SHOWN)
def test_a_config_of_the_manual(text, tmp_path, monkeypatch):
    assert text.startswith(("# topics/", "# ismstream.yaml", "# prometheus.yml"))
    if text.startswith("# prometheus.yml"):
        return
    for variable in re.findall(r"\$\{(\w+)\}", text):
        monkeypatch.setenv(variable, f"the-value-of-{variable}")
    for file in re.findall(r"\$\{file:([^}]+)\}", text):
        (tmp_path / file).write_text(f"the-content-of-{file}")
    (tmp_path / "shown.yaml").write_text(text)
    document, is_topic = Document(tmp_path / "shown.yaml", tmp_path), text.startswith("# topics/")
    document.validate(next(model for model in MODELS if model.suits(document.data)) if is_topic else Settings)
    assert document.findings == []
    jsonschema.validate(
        json.loads(json.dumps(YAML(typ="safe").load(text), default=str)),
        topic_schema() if is_topic else project_schema(),
    )


@pytest.mark.parametrize(("name", "schema"), [("topic", topic_schema), ("project", project_schema)])
def test_the_published_schema_is_current(name, schema):
    assert json.loads((ROOT / f"schemas/{name}.json").read_text()) == schema(), "run `make generated`"


@pytest.mark.parametrize("wrong", [{"sorce": {}}, {"commit": {"rollback": "some"}}, {"schedule": "* * * * *"}])
def test_the_schema_refuses_a_slip(wrong):
    good = {
        "source": {"system": "a", "table": "t", "serial": "id", "interval": "1s"},
        "sinks": {"b": {"system": "b", "table": "t"}},
    }
    jsonschema.validate(good, topic_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(good | wrong, topic_schema())


def test_the_reference_is_current_and_the_manual_explains_each_key():
    text = (ROOT / "docs/reference.md").read_text()
    assert text == "\n".join(reference()) + "\n", "run `make generated`"
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md") if page.name != "reference.md")
    assert [key for key in re.findall(r"^\| `(\w+)`", text, re.MULTILINE) if not re.search(rf"\b{key}\b", manual)] == []


def test_the_links_between_pages_hold():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w-]", "", one.lower().replace(" ", "-")) for one in titles], (
                page.name,
                anchor,
            )


def test_every_command_of_the_manual_exists_with_its_flags():
    root, unknown = typer.main.get_command(app), []
    names = "|".join(root.commands)
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        shown = re.findall(
            rf"(?:`|^ismstream |`ismstream |&& ismstream )((?:{names})\b[^`#&\n]*)", page.read_text(), re.M
        )
        for text in shown:
            command = root
            for word in text.split():
                if word not in getattr(command, "commands", {}):
                    break
                command = command.commands[word]
            flags = {flag for parameter in command.params for flag in parameter.opts}
            unknown += [(page.name, text, flag) for flag in re.findall(r"--[a-z-]+", text) if flag not in flags]
    assert unknown == []
