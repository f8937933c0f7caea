"""A small Google Cloud Storage on loopback, which the real clients and several processes can share.

    with object_store.running(latency=0.02) as store:
        UPath("gs://bucket/a").write_bytes(b"...")   # here, and in processes started from here
        store.objects["bucket", "a"].data, store.requests

`python -m tests.object_store --latency 0.02` serves from a process of its own, and prints the variables to export.
"""

import argparse
import base64
import bisect
import contextlib
import dataclasses
import functools
import itertools
import json
import os
import re
import sys
import threading
import time
from datetime import UTC, datetime
from unittest import mock
from urllib.parse import parse_qsl, unquote, urlsplit

import fsspec.config
import google_crc32c

from tests import loopback

BUCKET = "bucket"
# Google's libraries otherwise look for credentials, and ask the cloud's metadata address where they are.
OFFLINE = {"NO_GCE_CHECK": "true", "GCSFS_NO_TELEMETRY": "1", "FSSPEC_GS_TOKEN": "anon", "FSSPEC_GCS_TOKEN": "anon"}
_MAX_MERGED_OBJECTS = 32


class Refusal(Exception):
    """An HTTP status and its message."""


@dataclasses.dataclass
class Stored:
    data: bytes
    generation: int
    time: str

    @functools.cached_property
    def crc32c(self):
        return base64.b64encode(google_crc32c.value(self.data).to_bytes(4)).decode()


class ObjectStore(loopback.Server):
    """As in the real store there are no folders, and an object appears whole when its upload ends."""

    def __init__(self, latency=0.0):
        super().__init__()
        self.latency = latency  # seconds that each request waits; may be changed at any time
        self.buckets = {BUCKET}
        self.objects = {}  # (bucket, name) -> Stored
        self.requests = []  # (operation, name)
        self.refusal = None  # an HTTP status and a message to answer every request with
        self.refusals = {}  # the same for single operations, such as "read"
        self.unknown_requests = []  # such as one to create a bucket
        self.environment = OFFLINE | {"STORAGE_EMULATOR_HOST": self.url}
        self._uploads = {}
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    def names(self, prefix="", bucket=BUCKET):
        return sorted(name for where, name in list(self.objects) if where == bucket and name.startswith(prefix))

    def answer(self, request):
        time.sleep(self.latency)
        address = urlsplit(request.path)
        request.query = dict(parse_qsl(address.query))
        try:
            if self.refusal:
                raise Refusal(*self.refusal)
            for pattern, operation in _ROUTES:
                if match := re.fullmatch(pattern.replace("*", "([^/]+)"), f"{request.command} {address.path}"):
                    bucket, *rest = map(unquote, match.groups())
                    if bucket not in self.buckets:
                        raise Refusal(404, "The specified bucket does not exist.")
                    if operation in self.refusals:
                        raise Refusal(*self.refusals[operation])
                    with self._lock:
                        self.requests.append((operation, rest[0] if rest else request.query.get("name", "")))
                        answer = getattr(self, f"_{operation}")(request, bucket, *rest)
                    return request.reply_with_range(answer) if isinstance(answer, bytes) else request.reply(*answer)
            self.unknown_requests.append(f"{request.command} {address.path}")
            raise Refusal(400, f"The mock has no {request.command} {address.path}")
        except Refusal as refusal:
            status, message = refusal.args
            return request.reply(status, {"error": {"code": status, "message": message}})

    def _find(self, bucket, name, query):
        stored = self.objects.get((bucket, name))
        if not stored or int(query.get("generation", stored.generation)) != stored.generation:
            raise Refusal(404, f"No such object: {bucket}/{name}")
        return stored

    def _check_generation(self, bucket, name, query):
        """Generation 0 stands for no object, which is how a client asks for a create-only write."""
        current = self.objects[bucket, name].generation if (bucket, name) in self.objects else 0
        if int(query.get("ifGenerationMatch", current)) != current:
            raise Refusal(412, "At least one of the pre-conditions you specified did not hold.")

    def _store(self, bucket, name, data, query):
        self._check_generation(bucket, name, query)
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        self.objects[bucket, name] = Stored(bytes(data), next(self._numbers), now)
        return self._resource(bucket, name)

    def _resource(self, bucket, name):
        stored = self.objects[bucket, name]
        return {
            "kind": "storage#object",
            "bucket": bucket,
            "name": name,
            "size": str(len(stored.data)),
            "generation": str(stored.generation),
            "metageneration": "1",
            "crc32c": stored.crc32c,
            "timeCreated": stored.time,
            "updated": stored.time,
        }

    def _bucket(self, request, bucket):
        return 200, {"kind": "storage#bucket", "name": bucket, "id": bucket}

    def _list(self, request, bucket):
        prefix, delimiter = request.query.get("prefix", ""), request.query.get("delimiter")
        entries = set()
        for name in self.names(prefix, bucket):
            first, cut, _ = name[len(prefix) :].partition(delimiter) if delimiter else (name[len(prefix) :], "", "")
            entries.add((prefix + first + cut, bool(cut)))
        entries = sorted(entries)
        start = bisect.bisect_left(entries, (request.query.get("pageToken", ""),))
        end = start + min(int(request.query.get("maxResults", 1000)), 1000)
        page = {
            "kind": "storage#objects",
            "items": [self._resource(bucket, name) for name, is_folder in entries[start:end] if not is_folder],
            "prefixes": [name for name, is_folder in entries[start:end] if is_folder],
        }
        return 200, page | ({"nextPageToken": entries[end][0]} if end < len(entries) else {})

    def _describe(self, request, bucket, name):
        self._find(bucket, name, request.query)
        return 200, self._resource(bucket, name)

    def _read(self, request, bucket, name):
        return self._find(bucket, name, request.query).data

    def _delete(self, request, bucket, name):
        self._find(bucket, name, request.query)
        self._check_generation(bucket, name, request.query)
        del self.objects[bucket, name]
        return 204, b""

    def _copy(self, request, bucket, name, new_bucket, new_name):
        resource = self._store(new_bucket, new_name, self._find(bucket, name, {}).data, request.query)
        return 200, {"kind": "storage#rewriteResponse", "done": True, "resource": resource}

    def _move(self, request, bucket, name, new_name):
        resource = self._store(bucket, new_name, self._find(bucket, name, {}).data, request.query)
        del self.objects[bucket, name]
        return 200, resource

    def _compose(self, request, bucket, name):
        sources = json.loads(request.body)["sourceObjects"]
        if len(sources) > _MAX_MERGED_OBJECTS:
            raise Refusal(400, f"The number of source components exceeds the maximum ({_MAX_MERGED_OBJECTS})")
        data = b"".join(self._find(bucket, source["name"], source).data for source in sources)
        return 200, self._store(bucket, name, data, request.query)

    def _write(self, request, bucket):
        if request.query["uploadType"] == "resumable":
            name = request.query.get("name") or json.loads(request.body)["name"]
            upload = str(next(self._numbers))
            self._uploads[upload] = name, request.query, bytearray()
            return 200, b"", {"Location": f"{self.url}/uploads/{bucket}/{upload}"}
        boundary = re.escape(request.headers.get_boundary().encode())
        described, data = re.fullmatch(
            rb"--%s.*?(\{.*?\})(\r?\n)--%s\2[^\n]*\n\2(.*)\2--%s--" % ((boundary,) * 3), request.body, re.DOTALL
        ).group(1, 3)
        return 200, self._store(bucket, json.loads(described)["name"], data, request.query)

    def _append(self, request, bucket, upload):
        name, query, data = self._uploads[upload]
        start, total = re.fullmatch(r"bytes (?:(\d+)--?\d+|\*)/(\d+|\*)", request.headers["Content-Range"]).groups()
        data[int(start or len(data)) :] = request.body
        if total == "*" or int(total) > len(data):
            return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
        del self._uploads[upload]
        return 200, self._store(bucket, name, data, query)

    def _cancel(self, request, bucket, upload):
        self._uploads.pop(upload, None)
        return 499, b""


_ROUTES = [
    ("GET /download/storage/v1/b/*/o/*", "read"),
    ("GET /storage/v1/b/*/o/*", "describe"),
    ("GET /storage/v1/b/*/o/?", "list"),
    ("GET /storage/v1/b/*/?", "bucket"),
    ("DELETE /storage/v1/b/*/o/*", "delete"),
    ("POST /storage/v1/b/*/o/*/rewriteTo/b/*/o/*", "copy"),
    ("POST /storage/v1/b/*/o/*/moveTo/o/*", "move"),
    ("POST /storage/v1/b/*/o/*/compose", "compose"),
    ("POST /upload/storage/v1/b/*/o", "write"),
    ("(?:POST|PUT) /uploads/*/*", "append"),
    ("DELETE /uploads/*/*", "cancel"),
]


@contextlib.contextmanager
def running(latency=0.0):
    """Starts an empty store, and points gs:// at it in this process and in those that it starts."""
    anonymous = {protocol: {"token": "anon"} for protocol in ("gs", "gcs")}
    with (
        ObjectStore(latency) as store,
        mock.patch.dict(os.environ, store.environment),
        mock.patch.dict(fsspec.config.conf, anonymous),  # fsspec read the environment when it was imported
    ):
        try:
            yield store
        finally:
            if gcsfs := sys.modules.get("gcsfs"):
                gcsfs.GCSFileSystem.clear_instance_cache()  # a client remembers listings


def main():
    parser = argparse.ArgumentParser(description="Serve gs://bucket from memory, on loopback.")
    parser.add_argument("--latency", type=float, default=0.0, help="seconds that each request waits")
    with ObjectStore(parser.parse_args().latency) as store:
        print("export", *(f"{name}={value}" for name, value in store.environment.items()), flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            threading.Event().wait()


if __name__ == "__main__":
    main()
