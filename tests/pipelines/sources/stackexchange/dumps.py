"""Builds small Stack Exchange dumps."""

import io
from xml.sax.saxutils import quoteattr

import py7zr


def dump(root, *rows):
    lines = [
        row if isinstance(row, str) else f"<row {' '.join(f'{k}={quoteattr(str(v))}' for k, v in row.items())} />"
        for row in rows
    ]
    return "\n".join(['<?xml version="1.0" encoding="utf-8"?>', f"<{root}>", *lines, f"</{root}>"])


def seven_zip(files, method=py7zr.FILTER_BZIP2, **options):
    stream = io.BytesIO()
    filters = None if options else [{"id": method}]
    with py7zr.SevenZipFile(stream, "w", filters=filters, **options) as archive:
        for name, content in files.items():
            archive.writestr(content, name)
    return stream.getvalue()
