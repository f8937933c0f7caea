"""Makes conversations out of Stack Exchange dumps: a question's title, and the first paragraph of its accepted answer.

Each belongs to the person who asked. Prints JSON lines for `usertune prepare table`.
"""

import argparse
import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from selectolax.lexbor import LexborHTMLParser


def conversations(posts: Path) -> Iterator[dict[str, str]]:
    with gzip.open(posts) if posts.suffix == ".gz" else posts.open("rb") as file:
        rows = {row.attrib["Id"]: row.attrib for row in ElementTree.parse(file).getroot()}
    for question in rows.values():
        answer = rows.get(question.get("AcceptedAnswerId", ""))
        if answer and "OwnerUserId" in question and (paragraph := LexborHTMLParser(answer["Body"]).css_first("p")):
            user = f"{posts.parent.name}/{question['OwnerUserId']}"
            yield {"user": user, "prompt": question["Title"], "response": paragraph.text()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dumps", type=Path, help="a folder for each site, with its Posts.xml")
    for path in sorted(parser.parse_args().dumps.glob("*/Posts.xml*")):
        for conversation in conversations(path):
            print(json.dumps(conversation))
