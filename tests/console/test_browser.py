"""Chromium against a running product. With ISMSTREAM_SCREENSHOTS naming a folder, it keeps a picture of each page."""

from playwright.sync_api import expect

from ismstream.model.faults import Point
from tests.console.operator import look
from tests.rig import READ_TOKEN, TOKEN, write_yaml
from tests.servers import until

MARKUP = "<img src=x onerror=alert(1)>"


def test_an_operator_at_work(page, rig, scratch, place):
    source, target, files = scratch().make_orders(3000), scratch("postgresql").make_copy().make_copy("picky"), place()
    source.make_orders(3, "refunds").run(f"update refunds set region = '{MARKUP}' where seq = 2")
    target.run("alter table picky alter region type varchar(5)")
    rig.systems(source=source, target=target, files=files)
    rig.service(
        source={"fetch_count": 20},
        sinks={"copy": {}, "archive": {"system": "files", "file": "orders.csv", "if_exists": "append"}},
    )
    rig.service(
        "refunds", source={"table": "refunds"}, sinks={"copy": {"table": "picky"}}, commit={"rollback": "failed_rows"}
    )
    rig.service("invoices", source={"table": "invoices"})
    send = {
        "source": {"system": "files", "file": "in.dat", "settle": "0s"},
        "sinks": {"out": {"system": "files", "file": "out.dat"}},
    }
    write_yaml(rig.folder / "topics/statements.yaml", {"kind": "batch", **send})
    url = rig.open_console()
    rig.arm(Point.RENDERED, "delay 0.8")
    run = rig.start()
    run.logged("started the console")

    def press(name, within=None):
        (within or page).get_by_role("button", name=name, exact=True).focus()
        page.keyboard.press("Enter")

    def sign_in(token):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")

    page.goto(url)
    sign_in("a guess")
    expect(page.get_by_role("alert")).to_contain_text("not valid")
    look(page, "sign-in")
    sign_in(TOKEN)
    expect(page.locator("tbody tr").first).to_contain_text("has no table invoices")
    expect(page.locator("#service-orders")).to_contain_text("falling")
    look(page, "services")
    page.get_by_label("Filter").fill("ord")
    expect(page.locator("tbody tr:visible")).to_have_count(1)

    page.get_by_role("link", name="orders").click()
    expect(page.locator(".flow")).to_contain_text("Partition 0")
    look(page, "service")
    assert 0 < rig.status()["serial"] < 3000
    (rig.faults / Point.RENDERED).unlink()
    expect(page.locator("#lag")).to_have_text("0")
    press("Pause")
    expect(page.locator("#state")).to_have_text("paused")
    source.add_orders(5)
    expect(page.locator("#lag")).to_have_text("5")
    press("Set serial")
    page.keyboard.type("2990")
    expect(page.locator("#effect")).to_contain_text("10 rows will be sent again")
    look(page, "rewind")
    page.keyboard.press("Enter")
    expect(page.locator("#serial")).to_have_text("2990")
    press("Resume")
    expect(page.locator("#serial")).to_have_text("3005")
    assert [row[0] for row in target.copied()] == [*range(1, 3001), *range(2991, 3006)]

    page.goto(f"{url}/services/invoices")
    expect(page.locator("main")).to_contain_text("Create it, or correct the name")
    look(page, "failed")
    page.get_by_role("navigation").get_by_role("link", name="Dead letters").click()
    page.get_by_text("The row from refunds").click()
    expect(page.locator("details")).to_contain_text(MARKUP)
    expect(page.locator(".why")).to_contain_text(MARKUP)
    look(page, "dead-letters")
    target.run("alter table picky alter region type text")
    press("Replay serial 2")
    expect(page.locator("main")).to_contain_text("No dead letter is waiting")
    until(lambda: target.count("picky") == 3)

    page.get_by_role("link", name="Jobs").click()
    press("Run statements")
    page.get_by_label("Source file").fill(MARKUP)
    press("Run statements", page.get_by_role("dialog"))
    expect(page.locator("tbody")).to_contain_text(f"no file matches {files.folder}/{MARKUP}")
    look(page, "jobs")
    (files.folder / MARKUP).write_text("here")
    page.locator("tbody a").click()
    press("Retry " + page.locator("h1").inner_text())
    expect(page.locator("#state")).to_have_text("succeeded")
    look(page, "job")
    assert files.files()["out.dat"] == b"here"

    page.get_by_role("link", name="Audit").click()
    expect(page.locator("tbody tr")).to_have_count(6)
    look(page, "audit")
    press("Sign out")
    sign_in(READ_TOKEN)
    expect(page.locator("header")).to_contain_text("read-only")
    page.goto(f"{url}/services/orders")
    expect(page.locator("main button")).to_have_count(0)
    run.kill()
    expect(page.locator("#lost")).to_be_visible()
    assert (page.faults, [asked for asked in page.asked if not asked.startswith(url)]) == ([], [])
