"""The options of `prepare` that belong to one source or a few. A source refuses those that it does not know."""

import argparse
from typing import Any

Option = tuple[str, dict[str, Any]]  # a flag, and the keywords of `add_argument`


class StoreOnce(argparse.Action):
    """Stores a flag's value, and refuses a second one, which argparse would let replace the first without a word."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        earlier = getattr(namespace, self.dest, None)
        if flag and earlier not in (self.default, values):
            parser.error(f"{flag} takes one value, and is given both {earlier!r} and {values!r}. Leave one out")
        setattr(namespace, self.dest, values)


def value(flag: str, metavar: str, help: str, kind: type = str) -> Option:
    """Returns a flag that takes one value."""
    return flag, {"action": StoreOnce, "type": kind, "metavar": metavar, "help": help}


def switch(flag: str, help: str) -> Option:
    """Returns a flag that takes no value."""
    return flag, {"action": "store_true", "help": help}


def repeated(flag: str, metavar: str, help: str) -> Option:
    """Returns a flag that may be given several times, and collects its values in a list."""
    return flag, {"action": "append", "metavar": metavar, "help": f"{help}; repeat for more"}


# The keys are the names of the sources that take the options.
SOURCE_OPTIONS: dict[tuple[str, ...], list[Option]] = {
    ("table", "tfds", "grouper"): [
        value("--user-field", "NAME", "the field that holds the owner's id (default: user; for grouper, none)"),
        value("--text-field", "NAME", "the field that holds the text (default: text)"),
        value("--date-field", "NAME", "the field that holds the date"),
        value("--url-field", "NAME", "the field that holds the URL (default for table: url, where there is one)"),
        value("--unit", "WORDS", 'what one user is, such as "customer account"; the release repeats it'),
    ],
    ("table", "tfds"): [switch("--public", "a public corpus, without users")],
    ("table",): [
        switch("--example-level", "private data without users: protect each example alone"),
        value("--format", "NAME", "the files' format, such as jsonl or csv (default: as each one's name says)"),
        value("--records-field", "NAME", "the field of each object or row that holds a list of the records"),
        value("--date-format", "FORMAT", "the form of the dates, in strptime's codes, as in '%%d-%%m-%%Y %%H.%%M'"),
        value("--messages-field", "NAME", "the field that holds a chat, as a list of turns"),
        value("--system-field", "NAME", "the field that holds a chat's system turn"),
        value("--tools-field", "NAME", "the field that defines a chat's tools (default: tools or functions, if there)"),
        value("--documents-field", "NAME", "the field that holds a chat's documents, for its template"),
        repeated("--prompt-field", "NAME", "the field that holds the prompt of a pair, or a part of it"),
        value("--response-field", "NAME", "the field that holds the response of a pair"),
        value("--conversation-field", "NAME", "with a row per turn: the field that names the conversation"),
        value("--reply-field", "NAME", "with a row per turn: the field with the id of the row that it replies to"),
        value("--id-field", "NAME", "with --reply-field: the field with the row's own id (default: id)"),
        switch("--drop-shared", "with a row per turn: drop the conversations that several customers share"),
        value("--role-field", "NAME", "with a row per turn: the field that says who speaks (default: role)"),
        value("--order-field", "NAME", "with a row per turn: its number or time (default: the date, or order)"),
        repeated("--customer-role", "ROLE", "a role that marks the customer"),
        repeated("--agent-role", "ROLE", "a role to store as the assistant's"),
        value("--label-field", "NAME", "the field that holds the class, for classification"),
        value("--pair-field", "NAME", "the field that holds the second text, for classifying pairs"),
        repeated("--keep-field", "NAME", "store this field too"),
        value("--piece-chars", "N", "cut each text into pieces of at most this many characters", int),
    ],
    ("table", "stackexchange", "news", "email", "task"): [
        value("--encoding", "NAME", "the text encoding of CSV and JSON files (default: utf-8)"),
    ],
    ("table", "stackexchange", "news", "tfds", "grouper"): [
        value("--date-order", "ORDER", "day-first or month-first: how to read 01/02/2024"),
    ],
    ("table", "stackexchange", "task"): [
        value("--tsv-quotes", "HOW", "text or syntax: whether a TSV's quotes are part of the text or enclose fields"),
    ],
    ("stackexchange",): [
        value("--site", "NAME", "take all the files as this one site (default: by path)"),
        switch("--sentences", "make each sentence an example"),
    ],
    ("task",): [value("--task", "NAME", "sst2, mnli, qqp, qnli, e2e or dart")],
    ("email",): [value("--aliases", "FILE", "a line for each person, with all their addresses")],
    ("tfds", "grouper"): [
        switch("--by-domain", "--user-field is a URL, and its registered domain is the user"),
        switch("--keep-splits", "keep the splits that the files' names give"),
    ],
}
