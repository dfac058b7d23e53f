"""What every kind of store must do, and what is particular to each."""

import hashlib
import os
import posixpath
import random
import socket
import stat
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import pytest

from ismstream.config.stores import StoreSystem
from ismstream.files.connection import StoreConnection
from ismstream.files.names import locate
from ismstream.files.stores.ftp import size_in_listing
from ismstream.files.stores.local import LocalStore
from ismstream.model.errors import Misconfigured, Unavailable
from tests.file_servers import PASSWORD, Pyftpdlib

KINDS = {
    "local": ("local", {}, {}),
    "pyftpdlib": ("pyftpdlib", {}, {}),
    "pyftpdlib active": ("pyftpdlib", {}, {"passive": False}),
    "pyftpdlib tls": ("pyftpdlib", {"tls": True}, {}),
    "pyftpdlib list only": ("pyftpdlib", {"without": ("SIZE", "MLSD", "MLST", "REST")}, {}),
    "vsftpd": ("vsftpd", {}, {}),
    "vsftpd active": ("vsftpd", {}, {"passive": False}),
    "vsftpd tls": ("vsftpd", {"tls": True}, {}),
    "vsftpd implicit tls": ("vsftpd", {"tls": True, "implicit_ssl": "YES"}, {"implicit_tls": True}),
    "vsftpd list only": ("vsftpd", {"cmds_denied": "SIZE,REST"}, {}),
    "openssh": ("openssh", {}, {}),
}


def site_at(place):
    return StoreConnection("partner", StoreSystem.model_validate(place.system), Path())


@contextmanager
def store_at(place):
    with closing(site_at(place)) as site, site.use() as store:
        store.at = lambda name: locate(store, name)
        yield store


@pytest.fixture(params=KINDS)
def where(request, place):
    kind, settings, options = KINDS[request.param]
    return place(kind, **settings).using(**options)


@pytest.fixture
def store(where):
    with store_at(where) as opened:
        yield opened


@pytest.mark.parametrize("data", [b"", b"\x00\x0a\x0d\x0a\xff", random.Random(1).randbytes(1_500_000)], ids=len)
def test_bytes_arrive_and_come_back_unchanged(where, store, data):
    store.put(store.at("a/b/file"), data)
    assert hashlib.sha256(where.files()["a/b/file"]).digest() == hashlib.sha256(data).digest()
    assert store.part(store.at("a/b/file"), 0, 3) == data[:3]
    assert store.size(store.at("a/b/file")) == len(data)
    assert b"".join(store.read_from(store.at("a/b/file"), len(data) // 2)) == data[len(data) // 2 :]
    assert b"".join(store.read(store.at("a/b/file"))) == data


@pytest.mark.parametrize("name", [".hidden.tmp", "two  words", "주문 ポ.dat", "a;b $(c) 'd' [e] %41", "-l"])
def test_a_name_is_only_a_name(where, store, name):
    store.put(store.at(f"x {name}"), b"other")
    assert store.size(store.at(name)) is None
    store.put(store.at(name), b"abc")
    store.remove(store.at(f"x {name}"))
    assert (store.size(store.at(name)), where.files()) == (3, {name: b"abc"})


def test_a_missing_file_is_told_from_other_errors(store):
    for path in (store.at("none"), store.at("no/such")):
        assert (store.size(path), store.exists(path), store.remove(path)) == (None, False, None)
        with pytest.raises(FileNotFoundError):
            list(store.read(path))
        with pytest.raises(FileNotFoundError):
            store.rename(path, store.at("new"))
        with pytest.raises(FileNotFoundError):
            store.write_at(path, 3, b"abc")
    assert store.is_alive()


def test_a_rename_replaces_and_a_repeat_of_it_changes_nothing(where, store):
    store.put(store.at("final"), b"a longer old one")
    store.put(store.at(".new"), b"new")
    store.rename(store.at(".new"), store.at("final"))
    with pytest.raises(FileNotFoundError):
        store.rename(store.at(".new"), store.at("final"))
    assert where.files() == {"final": b"new"}


@pytest.mark.parametrize("begun", [b"", b"de", b"def\n"])
def test_writing_at_an_offset_completes_a_torn_tail(where, store, begun):
    store.put(store.at("file"), b"abc\n" + begun)
    store.write_at(store.at("file"), 4, b"def\n")
    assert where.files() == {"file": b"abc\ndef\n"}


def test_abilities_are_found_out_without_a_change(where, store):
    assert store.lacks() <= {"offset"}
    assert list(where.folder.iterdir()) == []
    store.put(store.at("file"), b"abc")
    assert where.files() == {"file": b"abc"}


@pytest.mark.parametrize("kind", ["local", "pyftpdlib", "openssh"])
def test_the_permission_mask(place, kind):
    with store_at(where := place(kind).using(permissions="604")) as store:
        store.put(store.at("file"), b"abc")
    assert stat.S_IMODE((where.folder / "file").stat().st_mode) == 0o604


@pytest.mark.parametrize(
    ("kind", "settings", "stored"),
    [
        ("pyftpdlib", {}, b"a\nb\n"),
        ("vsftpd", {"ascii_upload_enable": "YES"}, b"a\nb\n"),
        ("vsftpd", {}, b"a\r\nb\r\n"),
    ],
)
def test_the_size_check_allows_for_ascii_mode(place, kind, settings, stored):
    with store_at(where := place(kind, **settings).using(transfer_mode="ASCII")) as store:
        store.put(store.at("whole"), b"a\nb\r\n")
        store.write(store.at("pieces"), [b"a\nb\r", b"\n"])
    assert where.files() == {"whole": stored, "pieces": stored}


def test_a_short_file_fails_the_size_check(place, monkeypatch):
    write = LocalStore.write
    monkeypatch.setattr(LocalStore, "write", lambda store, path, chunks: write(store, path, [chunks[0][:2]]))
    with pytest.raises(Unavailable, match=r"3 bytes was sent .* has 2"), store_at(place()) as store:
        store.put(store.at("file"), b"abc")


def test_without_the_size_check_a_server_need_not_list(place):
    where = place("vsftpd", cmds_denied="SIZE,LIST,NLST")
    with pytest.raises(Misconfigured, match="check_size: false"), store_at(where) as store:
        store.put(store.at("file"), b"abc")
    with store_at(where.using(check_size=False)) as store:
        store.put(store.at("file"), b"abc")
        assert (store.exists(store.at("file")), store.exists(store.at("none"))) == (True, False)


@pytest.mark.parametrize(
    ("line", "layout"),
    [
        ("-rw-r----- 1 bw bw 8552836 Jul 02 17:21 a b.dat", "MM DD HH:mm"),
        ("-rw-r-----   1 1000  1000  8552836 May 12  2007 a b.dat", "MM DD HH:mm"),
        ("-rw-r----- 1 bw 8552836 7월 2일 13:30 a b.dat", "MM DD HH:mm"),
        ("-rw-r--r--+ 1 0 0 8552836 2024-07-02 17:21 a b.dat", "yyyy-MM-dd HH:mm"),
        ("-rw-r----- 1 0 0 8552836 2024 7 2 17:21 a b.dat", "yyyy MM DD HH:mm"),
        ("07-02-24  05:21PM              8552836 a b.dat", "MM DD HH:mm"),
    ],
)
def test_a_listing_is_read_by_its_date_layout(line, layout):
    assert size_in_listing(["total 8", line], "a b.dat", layout) == 8552836
    assert size_in_listing(["total 8", line], "b.dat", layout) is None


@pytest.mark.parametrize("date", ["2024-07-02 17:21", "2024 Jul 2 17:21"])
def test_a_listing_in_another_layout_is_never_taken_for_a_missing_file(date):
    with pytest.raises(Misconfigured, match="list_date_format"):
        size_in_listing([f"-rw-r----- 1 bw bw 85 {date} a.dat"], "a.dat", "MM DD HH:mm")


def test_the_encoding_of_names(place):
    with store_at(where := place("vsftpd").using(name_encoding="cp949")) as store:
        store.put(store.at("주문.dat"), b"abc")
    assert [name.encode(errors="surrogateescape") for name in where.names()] == ["주문.dat".encode("cp949")]
    with pytest.raises(Misconfigured, match="name_encoding"), store_at(where) as store:
        store.put(store.at("😀"), b"abc")


@pytest.mark.parametrize(
    ("name", "directory", "absolute", "path"),
    [
        ("/rcv/biz/in.dat", "/rcv", True, "/rcv/biz/in.dat"),
        ("rcv/biz/in.dat", "/rcv", True, "/rcv/rcv/biz/in.dat"),
        ("biz/in.dat", "/rcv", False, "/rcv/biz/in.dat"),
        ("in.dat", "/rcv", False, "/rcv/in.dat"),
        ("/rcv/biz/in.dat", "/rcv/biz", True, "/rcv/biz/in.dat"),
        ("/rcv/biz/in.dat", "/rcv/biz", None, "/rcv/biz/rcv/biz/in.dat"),
    ],
)
def test_the_policy_on_absolute_paths(name, directory, absolute, path):
    policy = {} if absolute is None else {"absolute_paths": absolute}
    system = StoreSystem.model_validate({"url": f"file://{directory}", **policy})
    assert locate(LocalStore(system, system.addresses[0]), name) == path


@pytest.mark.parametrize("name", ["../x", "a/../../x", "..\\x", "a\r\nDELE b", "a\0", "a/"])
def test_no_name_leaves_the_directory_or_adds_a_command(place, name):
    with pytest.raises(Misconfigured, match="cannot be a file's name"), store_at(place("pyftpdlib")) as store:
        store.at(name)


@pytest.mark.parametrize(
    ("kind", "settings", "options", "cause"),
    [
        ("pyftpdlib", {}, {"password": "wrong-word"}, "refuses the login"),
        ("pyftpdlib", {"tls": True}, {"ca_file": None}, "certificate .* is not accepted"),
        (
            "openssh",
            {},
            {"host_key": None, "known_hosts": "/dev/null"},
            "host key of .* is unknown: ssh-ed25519 SHA256:",
        ),
        ("openssh", {}, {"host_key": "user.pub"}, "is not the known one"),
        ("openssh", {}, {"host_key": "nonsense"}, "is not a public key"),
        ("openssh", {}, {"key_file": "host"}, "refuses the login"),
    ],
)
def test_a_server_or_a_user_that_is_not_trusted(place, kind, settings, options, cause):
    where = place(kind, **settings).using(**options)
    folder = where.server.host.folder
    if options.get("host_key") == "user.pub":
        where.using(host_key=(folder / "user.pub").read_text())
    if "key_file" in options:
        where.using(key_file=str(folder / "host"))
    with pytest.raises(Misconfigured, match=cause) as refusal, store_at(where):
        pass
    assert "-word" not in str(refusal.value)


def test_a_certificate_is_for_one_host(place):
    where = place("pyftpdlib", tls=True)
    where.using(url=where.system["url"].replace("127.0.0.1", "localhost"))
    with pytest.raises(Misconfigured, match="Hostname mismatch"), store_at(where):
        pass


def test_a_known_hosts_file(place, tmp_path):
    where = place("openssh")
    (tmp_path / "known").write_text(f"[127.0.0.1]:{where.server.port} {where.system.pop('host_key')}")
    with store_at(where.using(known_hosts=str(tmp_path / "known"))) as store:
        assert store.size(store.at("none")) is None


def test_a_server_that_never_greets_gets_five_attempts_and_then_the_next_is_used(place):
    second = place("pyftpdlib")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        first = f"ftp://ism@127.0.0.1:{mute.getsockname()[1]}/rcv"
        with store_at(second.using(url=first, fallback=second.system["url"], connect_timeout="300ms")) as store:
            store.put(store.at("file"), b"abc")
        mute.setblocking(False)
        for _ in range(5):
            mute.accept()[0].close()
        with pytest.raises(BlockingIOError):
            mute.accept()
    assert second.files() == {"file": b"abc"}


def test_a_connection_that_the_server_ended_in_a_pause_is_replaced(monkeypatch):
    monkeypatch.setattr("ismstream.files.connection._TRUSTED_SECONDS", 0)
    with Pyftpdlib() as server, closing(site_at(where := server.place())) as site:
        for name in "ab":
            with site.use() as store:
                store.put(locate(store, name), b"")
            server.crash()
            server.start()
        assert where.names() == ["a", "b"]
        assert PASSWORD not in repr(site.system.addresses)


def test_a_listing_has_the_stamp_of_each_wanted_file(where, store):
    for name in ("a.csv", "x a.csv", "b.txt", "sub.csv/c.csv"):
        store.put(store.at(name), name.encode())
    listing = partial(store.listing, posixpath.dirname(store.at("a")), lambda name: name.endswith(".csv"))
    assert listing() == {name: (len(name), store.modified(store.at(name))) for name in ("a.csv", "x a.csv")}
    os.utime(where.folder / "a.csv", (time := listing()["a.csv"][1] + 1, time))
    assert listing()["a.csv"][1] == pytest.approx(time, abs=0.001)


@pytest.mark.parametrize("kind", ["openssh", "vsftpd"])
def test_files_that_stay_as_they_are_cost_no_request_of_their_own(place, kind, monkeypatch):
    (where := place(kind)).folder.joinpath("a").touch()
    with store_at(where) as store:
        listing = partial(store.listing, posixpath.dirname(store.at("a")), bool)
        monkeypatch.setattr("ismstream.files.stores.ftp._SAME_MINUTE", 0)
        first = [listing(), listing()][0]
        store.size = store.modified = None
        assert listing() == first != {}
