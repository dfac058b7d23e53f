"""In a browser: a dialog states the true effect, an action applies to what it showed, and a list says where it ends."""

import json
import re

import pytest
from playwright.sync_api import expect

from ismstream.model.faults import Point
from ismstream.state.audit import AuditEvent
from ismstream.state.jobs import Request
from ismstream.state.store import State
from tests.console.operator import look
from tests.rig import Writer, write_yaml
from tests.servers import until

LENIENT = {"rollback": "failed_rows", "max_failed_share": 1}
DOWN = "postgresql://nobody@127.0.0.1:9/gone"


@pytest.fixture
def source(rig, scratch):
    rig.systems(source=(made := scratch().make_orders(30)))
    return made


@pytest.fixture
def target(rig, scratch):
    rig.systems(target=(made := scratch("postgresql").make_copy()))
    return made


def refuse(target, condition="region = 'eu'", table="copy"):
    target.run(f"alter table {table} add constraint picky check (not ({condition}))")


def actions(rig):
    return [entry["action"] for entry in json.loads(rig.cli("audit", "--json"))["audit"]]


def paused_at_30(console, rig):
    console.start("services/orders")
    rig.applied(30)
    console.press("Pause")
    console.press("Set serial")


def test_a_serial_above_the_highest_warns_of_the_coming_rows(console, rig, source, target):
    rig.service()
    paused_at_30(console, rig)
    console.page.keyboard.type("500")
    expect(console.effect).to_contain_text("highest serial is 30, so its coming rows up to 500 will be skipped")


def test_a_rewind_into_a_key_says_that_the_service_will_stop(console, rig, source, target):
    target.run("create unique index on copy (seq)")
    rig.service()
    paused_at_30(console, rig)
    console.page.keyboard.type("20")
    expect(console.effect).to_contain_text(re.compile("10 rows will be sent again.*will stop on its own keys"))


def test_only_the_stuck_block_is_skipped_and_its_rows_are_shown(console, rig, source, target):
    source.run("update orders set region = 'the bad one' where seq = 15")
    refuse(target, "seq = 15")
    rig.service(source={"fetch_count": 10})
    console.start("services/orders")
    console.press("Skip the block")
    expect(console.effect).to_contain_text("Block 2 has 10 rows, serials 11 to 20")
    console.shows('"the bad one"', "#rows")
    expect(console.page.locator("dialog input")).to_have_count(0)
    look(console.page, "skip")
    console.confirm()
    rig.applied(30)
    assert [row[0] for row in target.copied()] == [*range(1, 11), *range(21, 31)]


def test_a_verify_that_fails_for_one_sink_goes_on_to_the_next(console, rig, source, target):
    target.make_copy("later")
    rig.service(sinks={"copy": {}, "later": {"system": "target", "table": "later"}})
    console.start("services/orders")
    rig.applied(30)
    target.run("drop table copy", "delete from later where seq < 3")
    console.press("Verify")
    console.shows("2 missing", "#sink-later")
    assert [sink["verified"]["outcome"] for sink in rig.status()["sinks"]] == ["failed", "differs"]


def test_an_abort_that_waits_for_a_target_is_shown_and_resume_asks(console, rig, source, target, proxy, postgres):
    rig.systems(target=target.url_at((relay := proxy(postgres)).port))
    rig.service()
    console.start("services/orders")
    rig.applied(30)
    relay.close()
    source.add_orders(5)
    console.shows("Retrying by itself")
    console.press("Abort")
    expect(console.effect).to_contain_text("will be sent again")
    console.confirm()
    console.shows("Its abort is waiting", "#waiting-change")
    console.press("Resume")
    console.shows("Resume, and drop the waiting abort?", "#question")
    assert rig.status()["waiting_change"] == "abort"


def test_a_reset_is_counted_anew_while_rows_flow(console, rig, source, target):
    rig.service()
    console.start("services/orders")
    rig.applied(30)
    console.press("Reset")
    expect(console.effect).to_contain_text("30 rows will be sent again")
    source.add_orders(12)
    expect(console.effect).to_contain_text("42 rows will be sent again")
    with Writer(source):
        until(lambda: rig.status()["serial"] > 100)
        console.confirm()
        expect(console.effect).to_contain_text(re.compile(r"[1-9]\d\d rows will be sent again"))
    assert "reset" not in actions(rig)


def test_the_lag_is_known_although_the_target_is_down_from_the_start(console, rig, source):
    rig.systems(target=DOWN)
    rig.service()
    console.start("services/orders")
    expect(console.page.locator("#lag")).to_have_text("30")


@pytest.mark.parametrize("fault", ["row", "server"])
def test_of_two_sinks_the_one_that_fails_is_marked(console, rig, source, target, fault):
    refuse(target.make_copy("second"), table="second")
    rig.systems(other=target if fault == "row" else DOWN)
    rig.service(sinks={"first": {}, "second": {"system": "other", "table": "second"}})
    console.start("services/orders")
    console.shows("has the error", "#sink-second")
    expect(console.page.locator("#sink-first")).not_to_have_class(re.compile("bad"))


def load(rig, place, rows, **sections):
    files = place()
    files.folder.joinpath("in.csv").write_text("seq,region\n" + "".join(f"{n},r{n}\n" for n in range(1, rows + 1)))
    rig.systems(files=files)
    source = {"system": "files", "file": "in.csv", "settle": "0s", "fetch_count": 100}
    sinks = {"copy": {"system": "target", "table": "copy"}}
    write_yaml(rig.folder / "topics/upload.yaml", {"kind": "batch", "source": source, "sinks": sinks, **sections})


def run_job(console):
    console.open("jobs")
    console.press("Run upload")
    console.confirm()
    expect(console.toast).to_contain_text("is requested")
    return console.page.locator("tbody a").first.inner_text()


def test_a_faulty_file_and_a_failed_job_come_first(console, rig, source, target, place):
    refuse(target, "region = 'r1'")
    rig.service("a_healthy_one")
    load(rig, place, 5)
    console.start()
    run_job(console)
    (rig.folder / "topics/zoo.yaml").write_text("source: {}")
    console.open("")
    expect(console.page.locator("tbody th")).to_have_text(["upload batch", "zoo", "a_healthy_one"])
    console.shows("has failed", "#service-upload")


def test_a_long_name_leaves_the_reason_readable(console, rig, source, target):
    rig.service("x" * 100, source={"table": "absent"})
    console.start()
    console.shows("has no table absent")
    look(console.page, "long-name")
    assert console.page.locator("tbody td").last.bounding_box()["width"] > 300


def letters(console, rig, source, target, count):
    source.add_orders(count - 30)
    source.run("update orders set region = 'eu'")
    refuse(target)
    rig.service(commit=LENIENT)
    console.start("dead-letters")
    console.shows(f"{count} waiting")


def test_many_letters_have_pages_a_search_and_a_replay_from_the_source(console, rig, source, target):
    letters(console, rig, source, target, 500)
    console.shows("1 to 100 are shown")
    console.page.get_by_role("link", name="Newer").click()
    console.shows("101 to 200 are shown")
    source.run("update orders set region = 'us' where seq = 444")
    console.page.get_by_label("Search the dead letters").fill("444")
    console.press("Search")
    expect(console.page.locator("#letters-orders tbody th").last).to_have_text(re.compile("44[45]|47[45]"))
    console.press("Replay serial 444 from the source")
    until(lambda: target.column("select seq from copy") == [444])


def test_discard_all_takes_only_the_letters_that_were_counted(console, rig, source, target):
    letters(console, rig, source, target, 30)
    console.press("Discard all")
    console.shows("Discard the 30 dead letters", "#question")
    source.run("insert into orders (region, amount) values ('eu', 1), ('eu', 2)")
    console.shows("32 waiting")
    console.confirm()
    expect(console.toast).to_have_text("Dead letters discarded: 30")
    expect(console.page.locator("tbody th")).to_have_text(["31", "32"])


def test_discard_all_leaves_the_letters_that_wait_for_their_replay(console, rig, source, target):
    letters(console, rig, source, target, 30)
    rig.cli("task", "pause", "orders")
    rig.reaches("paused")
    rig.cli("dead-letters", "replay", "orders", "--serial", "3")
    console.shows("being replayed")
    console.press("Discard all")
    console.shows("Discard the 29 dead letters", "#question")
    console.confirm()
    expect(console.page.locator("tbody th")).to_have_text(["3"])


def test_a_replay_that_fails_again_says_so(console, rig, source, target):
    letters(console, rig, source, target, 30)
    console.press("Replay serial 3")
    console.shows("failed again", "tbody tr:last-child")
    expect(console.toast).to_contain_text(re.compile("failed again: 1|to be replayed"))


def test_a_letters_values_are_whole_and_can_be_told_apart(console, rig, source, target):
    source.run("delete from orders")
    source.insert("orders", [("x" * 2000 + "the end",), (None,), ("NULL",), ("eu  ",)], "region")
    refuse(target, "true")
    rig.service(commit=LENIENT)
    console.start("dead-letters")
    console.shows("4 waiting")
    for summary in console.page.locator("summary").all():
        summary.click()
    shown = console.page.locator("dt:text-is('region') + dd").all_inner_texts()
    assert shown == [f'"{"x" * 2000}the end"', "NULL", '"NULL"', '"eu  "']
    look(console.page, "values")


def test_a_retry_is_refused_once_a_later_job_has_loaded_the_file(console, rig, target, place):
    refuse(target, "seq = 1")
    load(rig, place, 300)
    console.start()
    first = run_job(console)
    console.shows("failed", "tbody tr")
    target.run("alter table copy drop constraint picky")
    run_job(console)
    console.shows("succeeded", "tbody tr")
    console.press(f"Retry {first}")
    console.shows("since this one failed, so a retry would repeat its rows", "tbody tr:last-child")
    assert target.count("copy") == 300


def test_a_new_job_after_half_of_one_warns_of_repeats(console, rig, target, place):
    refuse(target, "seq = 250")
    load(rig, place, 300)
    console.start()
    first = run_job(console)
    console.shows("failed", "tbody tr")
    console.press("Run upload")
    expect(console.effect).to_contain_text(re.compile(f"{first} has delivered a part.*would repeat them. “Retry” goes"))
    console.confirm()
    console.shows(f"warning: the job {first} has delivered rows of in.csv", "tbody tr")


def test_a_jobs_bar_and_counts_are_those_of_its_rows(console, rig, target, place):
    refuse(target, "seq in (5, 6)")
    load(rig, place, 20_000, commit=LENIENT)
    rig.arm(Point.RENDERED, "delay 0.4")
    console.start()
    run_job(console)
    console.shows("rows and 2 dead letters", "tbody tr")
    text, share = console.page.locator("progress").evaluate("bar => [bar.parentNode.innerText, bar.value]")
    assert share == pytest.approx((int(text.split()[0].replace(",", "")) + 2) / 20_000, abs=0.005) and share < 0.5
    (rig.faults / Point.RENDERED).unlink()
    console.shows("succeeded", "tbody tr")
    console.shows("19,998 rows and 2 dead letters", "tbody tr")


def test_a_late_cancel_says_so_and_a_double_click_is_one_action(console, rig, target, place):
    load(rig, place, 5)
    console.start("services/upload")
    console.button("Pause").dblclick()
    expect(console.page.locator("#state")).to_have_text("paused")
    job = run_job(console)
    console.press(f"Cancel {job}")
    rig.operate(lambda operator: operator.resume(), "upload")
    console.shows("succeeded", "tbody tr")
    console.confirm()
    expect(console.toast).to_contain_text("Already ended")
    assert actions(rig) == ["resume", "batch run", "pause"]


def test_the_audit_and_the_jobs_have_pages_and_the_consoles_names(console, rig, source, target, place):
    load(rig, place, 1)
    letters(console, rig, source, target, 30)
    rig.operate(lambda operator: operator.pause(30), "upload")
    with State(rig.project.settings) as state:
        for number in range(150):
            state.jobs.add(state.tasks.get("upload"), f"job{number}", Request(), "a test")
        for _ in range(298):
            state.audit.record(AuditEvent("a test", "orders", "set-serial"))
    console.press("Discard serial 7")
    console.confirm()
    expect(console.toast).to_contain_text("discarded: 1")
    for path, first, sizes in (("audit", "Discard.*1, with serial 7", [100] * 3), ("jobs", "job149", [100, 50])):
        console.open(path)
        console.shows(re.compile(first, re.DOTALL), "tbody tr")
        for size in sizes[:-1]:
            expect(console.page.locator("tbody tr")).to_have_count(size)
            with console.page.expect_navigation():
                console.page.get_by_role("link", name="Older").click()
        expect(console.page.locator("tbody tr")).to_have_count(sizes[-1])
        expect(console.page.get_by_role("link", name="Older")).to_have_count(0)


def test_an_error_names_the_button(console, rig, source, target):
    refuse(target)
    rig.service()
    console.start("services/orders")
    console.shows("correct the row at the source and press “Resend as the source is now”")
    assert not re.search("--|ismstream task", console.main.inner_text())
    source.run("update orders set region = 'us'")
    console.press("Resend as the source is now")
    console.confirm()
    rig.applied(30)
