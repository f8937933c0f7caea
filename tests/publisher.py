"""A stand-in for the datasets' publishers on loopback, with the faults that real servers have."""

import base64
import hashlib

import google_crc32c
import huggingface_hub

from tests import loopback


class Publisher(loopback.Server):
    """Answers under /datasets/ as the Hugging Face Hub does, and elsewhere as Google Cloud Storage does."""

    def __init__(self):
        super().__init__()
        self.files = {}  # path -> bytes
        self.hashes = ("sha256", "md5", "crc32c")  # those that it gives
        self.honours_ranges = True
        self.cuts = []  # for each coming download, the bytes after which the connection drops
        self.statuses = []  # for each coming request, an error status
        self.hangs_up = []  # for each coming request, whether it gets no answer at all
        self.damaged = {}  # path -> the bytes that are sent in place of the described ones
        self.file_headers = {}  # sent with every file, besides those that describe it
        self.requests = []  # (method, path, range)
        self.logins = []  # each request's Authorization header, or None

    def __exit__(self, *details):
        huggingface_hub.close_session()  # its shared client keeps connections open, and a port may be used again
        super().__exit__(*details)

    def downloads(self):
        """Returns the path and the range of each request for a file's bytes."""
        return [(path, span) for method, path, span in self.requests if method == "GET" and not _is_hub(path)]

    def answer(self, request):
        asked = request.path.lstrip("/")
        self.requests.append((request.command, asked, request.headers.get("Range")))
        self.logins.append(request.headers.get("Authorization"))
        path = asked.removeprefix("store/")
        if self.hangs_up and self.hangs_up.pop(0):
            raise ConnectionError
        if self.statuses:
            return request.reply(self.statuses.pop(0))
        if path not in self.files:
            return request.reply(404)
        data = self.files[path]
        if _is_hub(asked):
            linked = {"X-Linked-ETag": f'"{hashlib.sha256(data).hexdigest()}"'} if "sha256" in self.hashes else {}
            return request.reply(302, b"Found", {"Location": f"/store/{path}", "X-Linked-Size": len(data), **linked})
        digests = {"crc32c": google_crc32c.value(data).to_bytes(4), "md5": hashlib.md5(data).digest()}
        given = [f"{name}={base64.b64encode(value).decode()}" for name, value in digests.items() if name in self.hashes]
        headers = {"ETag": f'"{digests["md5"].hex()}"', "X-Goog-Hash": ", ".join(given), **self.file_headers}
        if request.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return request.reply(412)
        if not self.honours_ranges:
            del request.headers["Range"]
        cut = self.cuts.pop(0) if self.cuts and request.command == "GET" else None
        return request.reply_with_range(self.damaged.get(path, data), headers, cut)


def _is_hub(path):
    return path.startswith("datasets/")
