"""An S3 bucket. A rename is a multipart upload that copies the object, since that can be completed only once."""

import json
import posixpath
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from ismstream.config.stores import Address, StoreSystem
from ismstream.files.names import is_temporary
from ismstream.files.stores.objects import ObjectStore, key_of, options_of
from ismstream.model.errors import Diverged, Misconfigured
from ismstream.model.extras import from_extra
from ismstream.model.faults import Point, reach
from ismstream.model.hashing import short_hash

_COPIED_PART = 2**30
_KEPT_SECONDS = 86400  # A lifecycle rule cannot abort a younger upload.
_CREDENTIALS = ("access_key_id", "secret_access_key", "session_token")
_OPTIONS = ("endpoint", "region", *_CREDENTIALS)


class S3Store(ObjectStore):
    """While an object is renamed, a second one beside it names the upload, whose end proves the copy."""

    def __init__(self, system: StoreSystem, address: Address) -> None:
        options = options_of(system)
        if unknown := sorted(options.keys() - set(_OPTIONS)):
            raise Misconfigured(f"s3:// has no option {unknown[0]}", f"Its options are {', '.join(_OPTIONS)}.")
        self._failures = from_extra("botocore.exceptions", "cloud")
        self._session = from_extra("botocore.session", "cloud").get_session()
        if "access_key_id" in options:
            self._session.set_credentials(*map(options.get, _CREDENTIALS))
        config = from_extra("botocore.config", "cloud").Config(
            connect_timeout=system.connect_timeout,
            read_timeout=system.timeout,
            retries={"max_attempts": 2},
            request_checksum_calculation="when_required",  # Not every S3 server knows the newer ones.
        )
        with self._s3_errors():
            if self._session.get_credentials() is None:
                remedy = (
                    "Give access_key_id and secret_access_key under the system's options, or as the AWS CLI takes them."
                )
                raise Misconfigured(f"there are no credentials for {address}", remedy)
            self._client = self._session.create_client(
                "s3", options.get("region"), endpoint_url=options.get("endpoint"), config=config
            )
        super().__init__(system, address)

    def settings(self) -> dict[str, Any]:
        """Both libraries get their credentials from the one that knows all of AWS's ways."""

        def credentials() -> dict[str, Any]:
            key, secret, token, *_ = self._session.get_credentials().get_frozen_credentials()
            soon = datetime.now(UTC) + timedelta(minutes=10)
            return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": soon}

        region, endpoint = self._client.meta.region_name, self._client.meta.endpoint_url
        place = {"region": "us-east-1" if region == "aws-global" else region, "endpoint": endpoint}
        return {**place, "credential_provider": credentials}

    @contextmanager
    def _s3_errors(self) -> Iterator[None]:
        try:
            yield
        except self._failures.ClientError as error:
            status = error.response["ResponseMetadata"].get("HTTPStatusCode")
            kind = FileNotFoundError if status == 404 else PermissionError if status in (401, 403) else OSError
            raise kind(f"{error.operation_name}: {error.response['Error'].get('Code')}") from None
        except (self._failures.BotoCoreError, ValueError) as error:
            raise OSError(str(error)) from None

    def _call(self, operation: str, **arguments: Any) -> Any:
        with self._s3_errors():
            return getattr(self._client, operation)(Bucket=self.address.host, **arguments)

    def _note_of(self, path: str, version: str = "") -> str:
        return posixpath.join(posixpath.dirname(key_of(path)), f".ismstream-{short_hash(key_of(path), version)}.tmp")

    def _noted(self, note: str) -> dict[str, Any] | None:
        with suppress(FileNotFoundError):
            return dict(json.loads(b"".join(self.read(note))))
        return None

    def _is_completed(self, noted: dict[str, Any], note: str) -> bool:
        with suppress(FileNotFoundError):  # Some servers answer with no parts instead.
            if self._call("list_parts", **noted["upload"]).get("Parts"):
                return False
        if time.time() > noted["at"] + _KEPT_SECONDS and super().size(noted["upload"]["Key"]) is None:
            raise Diverged(
                f"the upload of {noted['upload']['Key']} was completed and taken, or aborted, over a day ago",
                f"If the receiver lacks the file, delete {note}. If it has the file, delete {noted['copy']}.",
            )
        return True

    def size(self, path: str) -> int | None:
        """A temporary object is gone as soon as its copy is complete."""
        size = super().size(path)
        if size is None or not is_temporary(posixpath.basename(path)):
            return size
        if (noted := self._noted(note := self._note_of(path))) and self._is_completed(noted, note):
            self._forget(path, note)
            return None
        return size if noted else super().size(path)  # Another worker may just have finished.

    def _begin_copy(self, path: str, new: str, about: dict[str, Any]) -> dict[str, Any]:
        upload = {"Key": key_of(new), "UploadId": self._call("create_multipart_upload", Key=key_of(new))["UploadId"]}
        size, origin, tags = about["ContentLength"], {"Bucket": self.address.host, "Key": key_of(path)}, []
        for number, start in enumerate(range(0, size, _COPIED_PART), 1):
            span = (
                {"CopySourceRange": f"bytes={start}-{min(size, start + _COPIED_PART) - 1}"}
                if size > _COPIED_PART
                else {}
            )
            answer = self._call(
                "upload_part_copy",
                PartNumber=number,
                CopySource=origin,
                **span,
                **upload,
            )
            tags.append(answer["CopyPartResult"]["ETag"])
        tags = tags or [self._call("upload_part", PartNumber=1, Body=b"", **upload)["ETag"]]
        return {"upload": upload, "tags": tags, "at": time.time(), "copy": key_of(path)}

    def rename(self, path: str, new: str) -> None:
        about = self._call("head_object", Key=key_of(path))
        # A partner may use a name again.
        note = self._note_of(path, "" if is_temporary(posixpath.basename(path)) else f"{about['ETag']} {new}")
        if (noted := self._noted(note)) is None:
            noted = self._begin_copy(path, new, about)
            try:
                # Of two workers only one gets to name its upload, and not once the other has finished.
                self._call("put_object", Key=note, Body=json.dumps(noted).encode(), IfNoneMatch="*")
                if self._call("head_object", Key=key_of(path))["ETag"] != about["ETag"]:
                    raise OSError(f"{path} was replaced while it was copied")
            except OSError:
                with suppress(OSError):
                    if self._noted(note) == noted:
                        super().remove(note)
                    self._call("abort_multipart_upload", **noted["upload"])
                raise
        reach(Point.OBJECT_NOTED)
        if not self._is_completed(noted, note):
            parts = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(noted["tags"], 1)]
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **noted["upload"])
        reach(Point.OBJECT_COMPLETED)
        self._forget(path, note)

    def _forget(self, path: str, note: str) -> None:
        super().remove(path)
        super().remove(note)

    def remove(self, path: str) -> None:
        super().remove(path)
        if is_temporary(posixpath.basename(path)) and (noted := self._noted(note := self._note_of(path))):
            super().remove(note)
            with suppress(FileNotFoundError):
                self._call("abort_multipart_upload", **noted["upload"])

    def close(self) -> None:
        self._client.close()
