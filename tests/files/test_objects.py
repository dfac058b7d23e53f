"""Object storage, on a real S3 server."""

import os
import posixpath

import pytest

from ismstream.files import publication
from ismstream.files.stores import s3
from ismstream.model.errors import Diverged, Misconfigured
from ismstream.model.faults import Point
from tests.file_servers import PASSWORD
from tests.files.test_stores import store_at

# What serves gs:// and az:// speaks S3 too.
SHARED = {"handler": "ismstream.files.stores.objects:ObjectStore"}


@pytest.mark.parametrize("options", [{}, SHARED], ids=["s3", "shared"])
def test_objects_are_written_listed_renamed_and_read(place, options):
    where = place("s3").using(**options)
    files = {"empty": b"", "주문 a;b $(c) [e] %41 #+?": b"abc", "sub/large": os.urandom(17 * 2**20)}
    with store_at(where) as store:
        for name, data in files.items():
            assert store.size(store.at(name)) is None
            store.put(store.at(".ismstream-1.tmp"), data)
            store.rename(store.at(".ismstream-1.tmp"), store.at(name))
            assert b"".join(store.read_from(store.at(name), len(data) // 2)) == data[len(data) // 2 :]
        assert store.listing(posixpath.dirname(store.at("a")), bool) == {
            name: store.stamp(store.at(name)) for name in list(files)[:2]
        }
        assert store.lacks() == {"append"}
        with pytest.raises(ZeroDivisionError):
            store.write(store.at("half"), (bytes(1 // count) for count in (1, 0)))
    assert where.files() == files


def crashing(store, point, monkeypatch):
    def reach(reached):
        if reached == point:
            raise SystemExit

    store.put(temp := store.at(".ismstream-1.tmp"), b"rows")
    file = publication.Staged("", temp, store.at("out"), "fail", 4)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(s3, "reach", reach)
        publication.publish(store, file, None, again=False)
    return file


@pytest.mark.parametrize("point", [Point.OBJECT_NOTED, Point.OBJECT_COMPLETED])
@pytest.mark.parametrize("is_taken", [False, True])
def test_an_object_that_its_receiver_has_taken_is_not_made_again(place, point, is_taken, monkeypatch):
    with store_at(where := place("s3")) as store:
        file, received = crashing(store, point, monkeypatch), []
        for _ in range(2):
            if is_taken and "out" in where.names():
                received.append(where.files()["out"])
                where.take("out")
            publication.publish(store, file, None, again=True)
    assert [*received, *where.files().values()] == [b"rows"]


def test_an_upload_that_a_lifecycle_rule_may_have_aborted_is_left_to_a_person(place, monkeypatch):
    with store_at(where := place("s3")) as store:
        file = crashing(store, Point.OBJECT_COMPLETED, monkeypatch)
        where.take("out")
        monkeypatch.setattr(s3, "_KEPT_SECONDS", -1)
        with pytest.raises(Diverged, match="completed and taken, or aborted"):
            publication.publish(store, file, None, again=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"secret_access_key": f"x{PASSWORD}"}, "SignatureDoesNotMatch"),
        ({"bucket": "b"}, "no option bucket"),
        ({}, "NoSuchBucket"),
    ],
)
def test_a_refusal_is_named_and_shows_no_secret(place, change, message):
    where = place("s3")
    where.using(options=where.system["options"] | change, **({} if change else {"url": "s3://missing/in"}))
    with pytest.raises(Misconfigured, match=message) as caught, store_at(where):
        pass
    assert PASSWORD not in str(caught.value)
