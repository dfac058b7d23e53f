"""Zip archives and PGP messages. GnuPG is the other side."""

import gzip
import io
import os
import zipfile

import pytest

from ismstream.config.format import Format, SourceFormat
from ismstream.config.pgp import Pgp
from ismstream.files import pgp
from ismstream.files.readers.choice import reader_for_name
from ismstream.files.readers.reader import ReadSettings
from ismstream.files.readers.seekable import seekable_copy
from ismstream.files.writers.choice import file_writer
from ismstream.model.errors import BadRow, Misconfigured
from tests.files.test_mainframe import rows_of
from tests.gpg import PASSPHRASE


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def ids(data, **settings):
    reader = reader_for_name(SourceFormat.model_validate(settings) if settings else None, "in.ZIP", ReadSettings())
    return [(row["#record"], row["id"]) for rows in reader.read([data]) for row in rows.to_pylist()]


def test_the_files_of_an_archive_are_read_in_the_order_of_their_names():
    members = {"b/2.jsonl.gz": gzip.compress(b'{"id": 3}'), "b/": "", "a.csv": "id\n1\n2\n", "__MACOSX/._a.csv": "\0"}
    assert ids(zipped(members)) == [(1, "1"), (2, "2"), (3, "3")]
    assert ids(zipped(members | {"README": "x"}), type="csv", member="*.csv") == [(1, "1"), (2, "2")]
    assert ids(zipped({"A.CSV": "id\n1\n", "b.csv": "id\n2\n"}), type="csv", member="*.csv") == [(1, "1"), (2, "2")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (zipped({"../x.csv": "id\n1\n"}), "the name '../x.csv' leads out of the archive"),
        (zipped({"/x.csv": "id\n1\n"}), "leads out of the archive"),
        (zipped({"a.csv": "id\n1\n"})[:-5], "is not a zip archive, or not whole"),
        (zipped({"a.csv": "id\n1\n"}, zipfile.ZIP_STORED).replace(b"id\n1", b"id\n2"), "Bad CRC-32"),
        (zipped({"a.csv": "id\n1\n"}, zipfile.ZIP_BZIP2), "a compression other than deflate"),
        (zipped({"a.csv": "id\n1\n", "README": ""}), "README: give the file a format"),
        (zipped({"a.csv.zip": ""}), "an archive within an archive"),
        (zipped({"a.csv": "id,b\n1,2\n3\n"}), "in.ZIP, a.csv, record 2: "),
        (zipped({}), "no file in it matches"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_that_is_refused(data, message):
    with pytest.raises(BadRow) as caught:
        ids(data)
    assert str(caught.value).startswith("in.ZIP")
    assert message in str(caught.value)


def test_an_archive_that_unpacks_to_too_much_is_refused_unread(monkeypatch):
    data = zipped({"a.csv": bytes(101 * 2**20)})
    monkeypatch.setattr(zipfile.ZipFile, "open", None)
    with pytest.raises(BadRow, match="would unpack to 105,906,176"):
        ids(data)


def test_a_copy_on_the_disk_is_not_plain_text():
    data = b"secret rows " * 1000 + os.urandom(99)
    with seekable_copy(io.BytesIO(data)) as copy:
        assert b"secret" not in os.pread(copy.raw._file.fileno(), len(data), 0)
        assert [(copy.seek(at), copy.read(50)) for at in (9001, 7, len(data) - 3)] == [
            (at, data[at : at + 50]) for at in (9001, 7, len(data) - 3)
        ]


def opened(message, **keys):
    return b"".join(pgp.decrypted([message[:100], message[100:]], Pgp.model_validate(keys), "in.pgp"))


def test_what_gpg_sends_is_read(gpg):
    data, own = os.urandom(2**20), {key: gpg.keys[key] for key in ("secret_key", "passphrase")}
    assert opened(gpg.send(data), **gpg.keys) == opened(gpg.send(data, "--armor"), **gpg.keys) == data
    assert opened(gpg.send(data, signer=None), **own) == data
    assert opened(gpg.send(data, to=None), public_key=gpg.keys["public_key"]) == data


def test_a_message_that_is_not_whole_and_genuine_is_refused(gpg):
    whole = gpg.send(data := os.urandom(100_000))
    changed = whole[:50_000] + bytes([whole[50_000] ^ 1]) + whole[50_001:]
    others = [gpg.send(data, signer="stranger"), gpg.send(data, signer=None), gpg.send(data, to="stranger")]
    for message in (whole[:-1], whole + whole, whole[:50_000], changed, *others, data, b""):
        with pytest.raises(BadRow, match=r"in\.pgp is not accepted as a PGP message: \w") as caught:
            opened(message, **gpg.keys)
        assert "backtrace" not in str(caught.value)
    with pytest.raises(BadRow, match="holds several PGP messages"):
        opened(gpg.send(data, "--armor") * 2, **gpg.keys)


def test_a_key_that_cannot_be_used_is_no_fault_of_the_file(gpg):
    for wrong, message in [
        ({"passphrase": "x" + PASSPHRASE}, "Is the passphrase right"),
        ({"public_key": "no.pub"}, "no.pub"),
    ]:
        with pytest.raises(Misconfigured, match=message) as caught:
            opened(gpg.send(b"rows"), **gpg.keys | wrong)
        assert PASSPHRASE not in str(caught.value)
        with pytest.raises(Misconfigured, match=message):
            pgp.check_keys(Pgp.model_validate(gpg.keys | wrong), "write")


def test_gpg_reads_what_is_written_and_no_piece_is_plain_text(gpg):
    layout, rows = Format.for_file("out.csv.zip", None), rows_of(name=["secret one", "secret two"])
    writer = file_writer(layout, None, pgp=Pgp.model_validate(gpg.keys), work_key="ab" * 64)
    records, parameters = writer.encode(rows).records, {"TGT_FILE_NAME": "/out/out.csv.zip.asc"}
    whole = b"".join(writer.content(rows, records, parameters))
    assert whole.startswith(b"-----BEGIN PGP MESSAGE")
    assert unzipped(gpg.receive(whole)) == {"out.csv": b"name\nsecret one\nsecret two\n"}
    head, body = writer.piece(rows, records, parameters)
    assert b"secret" not in body
    whole = b"".join(writer.whole(lambda: io.BytesIO(head + 2 * body), parameters, {}))
    assert unzipped(gpg.receive(whole)) == {"out.csv": b"name\n" + 2 * b"secret one\nsecret two\n"}
