import re
from pathlib import Path

import pytest

from ismstream.config.loader import load_project
from ismstream.model.errors import WrongCall

ROOT = Path(__file__).parents[2]
PROJECT = "systems:\n  shop: postgresql://app@127.0.0.1/shop\n  ledger: sqlite:///ledger.db\n"
SERVICE = """\
source:
  system: shop
  table: orders
  serial: seq
sinks:
  copy:
    system: ledger
    table: copy
"""


@pytest.fixture
def load(tmp_path):
    def go(service=SERVICE, project=PROJECT):
        (tmp_path / "topics").mkdir(exist_ok=True)
        for name, content in (("ismstream.yaml", project), ("topics/orders.yaml", service)):
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_project(tmp_path)

    return go


@pytest.fixture
def findings(load):
    def go(*arguments, **keywords):
        with pytest.raises(WrongCall) as error:
            load(*arguments, **keywords)
        return str(error.value)

    return go


def with_source(*lines, table=True):
    text = SERVICE if table else SERVICE.replace("  table: orders\n", "")
    return text.replace("sinks:", "".join(f"  {line}\n" for line in lines) + "sinks:")


def test_defaults(load, tmp_path):
    project = load()
    source = project.services["orders"].source
    assert (source.fetch_count, source.interval, source.busy_interval, source.start_after) == (1000, 30, 0, 0)
    assert project.settings.systems["ledger"].address.database == str(tmp_path / "ledger.db")
    assert project.local_parts == ["kafka", "state"]


def test_all_findings_come_in_one_pass_with_file_line_and_remedy(findings):
    service = with_source("fetch_cuont: 5", "interval: 30").replace("system: ledger", "system: lodger")
    assert findings(service, PROJECT + "prefix: ${NOT_SET_ANYWHERE}\n").splitlines() == [
        "ismstream.yaml:4: prefix: the variable NOT_SET_ANYWHERE is not set. "
        "Export it, or write ${NOT_SET_ANYWHERE:-default}",
        "topics/orders.yaml:5: source.fetch_cuont: this version has no such key. Did you mean fetch_count?",
        "topics/orders.yaml:6: source.interval: '30' is not a duration. "
        "Write a number and one of ms, s, m, h and d, such as 30s",
        "topics/orders.yaml:9: sinks.copy.system: ismstream.yaml has no system lodger. Its systems are: shop, ledger",
    ]


@pytest.mark.parametrize(
    ("service", "expected"),
    [
        (with_source("query: select * from t where seq > #STARTSEQ#"), ":5: source.query: YAML reads #STARTSEQ#"),
        (
            with_source("query: select * from t where seq > #START#", "").replace("query: ", "query: |\n    "),
            "#START# is not",
        ),
        (with_source("query: 'select * from t_#TABLE_NAME#'", table=False), "#TABLE_NAME# has no value"),
        (with_source("query: select * from t limit 5"), "would hide all later rows"),
        (with_source("query: select 1; drop table t"), "single SELECT"),
        (with_source("query: \"select * from t where d like '#DATE#%'\""), "inside a longer quoted text"),
        (with_source("query: \"select * from t where d = '#DATE#'\""), "never changes"),
        (with_source("serial: id"), ":5: source.serial: this key is given twice"),
        (with_source("fetch_count: 1,000"), "without separators"),
        (with_source("fetch_count:"), "the value is missing"),
        (with_source("timezone: Seoul"), "IANA"),
        (with_source("start_date: 01/02/2024"), "20240131 or 2024-01-31"),
        (with_source("reset: {when: end_marker}"), "needs a field"),
        (with_source("reset: {when: system_date, max_serial: 5}"), "max_serial has no effect"),
        (with_source("guard: {method: off, hold: 1s}"), "hold has no effect"),
        (with_source("guard: sometimes"), "source.guard"),
        (SERVICE.replace("orders", "orders_{yyyyQQ}"), "'QQ' in the date pattern"),
        (SERVICE + "  other: {system: shop, table: b}\nparallel: {}\n", ":10: parallel: parallel mode allows one sink"),
        (SERVICE + "parallel: {workers: 4}\ntopic: {partitions: 2}\n", "as many partitions"),
        (SERVICE + "parallel: {wokers: 4}\n", "Did you mean workers?"),
        (SERVICE + "    tabel: x\n", "Did you mean table?"),
        (SERVICE.replace("ledger", "shop").replace("table: copy", "table: orders"), "the source table itself"),
        (SERVICE.replace("  serial", "\tserial"), ":4: this is not valid YAML"),
        (SERVICE.replace("system: shop", "system:\xa0shop"), "no-break space"),
        ("kind: batch\n" + SERVICE, "serial has no effect with kind: batch"),
        ("kind: online\n" + SERVICE, "Use 'deferred' or 'batch'"),
        (SERVICE + "pre_tasks: []\n", "pre_tasks: only a batch service has this key"),
        (SERVICE.replace("table: orders", "file: a.csv", 1), "source.file: only a batch service has this key"),
        (SERVICE + "    file: a.csv\n", "table has no effect with a file"),
        ("", "source: this key is required"),
        ("- a\n", "must hold settings"),
        (SERVICE.encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_mistake_is_named(findings, service, expected):
    assert expected in findings(service)


@pytest.mark.parametrize(
    "bomb",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12)),
        "a: &a [*a]",
        "a: " + "[" * 3000 + "]" * 3000,
        "#" * 2**21,
    ],
    ids=["aliases", "cycle", "nesting", "size"],
)
def test_a_file_beyond_the_limits_is_refused(findings, bomb):
    assert re.search("goes beyond|nests deeper|larger than", findings(bomb))


def test_a_file_means_the_same_however_it_was_saved(load):
    clean = load(with_source("reset: system_date", "start_date: 20240131", "interval: 90s")).services
    typed = with_source("reset: {when: System-Date}", "start_date: 2024/1/31", "interval: 1.5 M")
    assert load(b"\xef\xbb\xbf---\r\n\r\n" + typed.replace("\n", "  \r\n").encode()).services == clean


def test_variables_aliases_and_values_that_look_like_numbers(load, monkeypatch):
    monkeypatch.setenv("COUNT", "50")
    service = with_source("fetch_count: ${COUNT}", "reset: {when: end_marker, field: k, value: 007}")
    service = service.replace("  copy:", "  copy: &base") + "  more: {<<: *base, table: '${NOT_SET:-b}$${c}'}\n"
    loaded = load(service).services["orders"]
    assert (loaded.source.fetch_count, loaded.source.reset.value) == (50, "007")
    assert (loaded.sinks["more"].system, loaded.sinks["more"].table) == ("ledger", "b${c}")


def test_a_service_overrides_the_projects_parallel_settings(load):
    project = PROJECT + "parallel: {checkpoint: 3, commit_timeout: 30s}\n"
    assert load(SERVICE, project).services["orders"].parallel is None
    parallel = load(SERVICE + "parallel: {checkpoint: 0}\n", project).services["orders"].parallel
    assert (parallel.checkpoint, parallel.commit_timeout, parallel.workers) == (0, 30, 4)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("kafka: 127.0.0.1:9092", "write local, or librdkafka properties"),
        ("kafka: {bootstrap.servers: h, lnger.ms: 1}", "kafka.lnger.ms: librdkafka refuses it"),
        ("kafka: {bootstrap.servers: h, acks: 0}", "sets this property itself"),
        ("kafka: {bootstrap.servers: h, ssl.keystore.password: hunter2}", "cannot honour"),
        ("state: mysql://u:hunter2@h/d", "SQLite or PostgreSQL"),
        ("  other: 'postgresql://u:hunter2@h:port/d'", "not a database URL"),
        ("  other: 'postgresql://u:x@hunter2@h/d'", "second @"),
        ("  other: 'gopher://u:hunter2@h/d'", "gopher:// is not supported"),
        ("  other: {url: 'ftp://u:hunter2@h/d', pasive: true}", "Did you mean passive?"),
        ("  other: {url: 'sftp://u:hunter2@h/d', passive: true}", "passive has no effect with sftp://"),
        ("  other: {url: 'ftp://u:hunter2#1@h/d'}", "URL"),
        ("  other: {url: 'mysql://u:hunter2@h/d' x}", "not valid YAML"),
        ("consul: {token: hunter2}", "no such key"),
    ],
)
def test_a_mistake_in_the_project_file_is_named_without_its_password(findings, line, expected):
    found = findings(project=f"{PROJECT}{line}\n")
    assert expected in found and "hunter2" not in found


def test_a_loaded_project_does_not_print_its_passwords(load):
    assert "hunter2" not in repr(load(project=PROJECT.replace("app@", "app:hunter2@")))


def test_the_examples_and_the_configs_in_the_docs_are_valid(tmp_path, monkeypatch):
    monkeypatch.setenv("MASK_KEY", "a key for the example")
    assert load_project(ROOT).services
    shown = 0
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for text, name in re.findall(r"```yaml\n(# (topics/\w+\.yaml).*?)```", page.read_text(), re.DOTALL):
            folder = tmp_path / str(shown := shown + 1)
            (folder / "topics").mkdir(parents=True)
            stores = "  archive: file:archive\n  partner: ftp://ism@ftp1/rcv\n"
            stores += "  source: sqlite:///sample.db\n  target: sqlite:///copy.db\n"
            (folder / "ismstream.yaml").write_text((ROOT / "ismstream.yaml").read_text() + stores)
            (folder / name).write_text(text)
            assert load_project(folder).services
    assert shown > 5
