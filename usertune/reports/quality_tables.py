"""The scores of synthetic texts as tables, which the report and `usertune evaluate` both show."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Scores = Mapping[str, Any]

_SOURCE_TITLES = {
    "commonest_label": "Always the commonest label",
    "floor": "Floor: starting model",
    "unresampled": "Without resampling",
    "synthetic": "Synthetic",
    "ceiling": "Ceiling: real users",
    "all_synthetic": "All synthetic texts",
    "all_real": "All real training texts",
    "held_out": "Held-out users",
}
_LENGTH_COLUMNS = {
    "length_p10": ("10th percentile", ",.0f"),
    "length_median": ("Median", ",.0f"),
    "length_p90": ("90th percentile", ",.0f"),
    "length_gap": ("Gap to held-out", ",.1f"),
}
_DIVERSITY_COLUMNS = {
    "distinct_words": ("Distinct words", ".1%"),
    "distinct_pairs": ("Distinct word pairs", ".1%"),
    "repeated": ("Repeated texts", ".1%"),
}
_COPYING_COLUMNS = {"copied_whole": ("Whole", ".1%"), "copied_passage": ("Whole or a passage", ".1%")}
_CLASSIFIER_COLUMNS = {"texts": ("Texts", ","), "macro_f1": ("Macro-F1", ".1f"), "accuracy": ("Accuracy, %", ".1f")}


class ScoreCell(NamedTuple):
    """A score and its 95% interval, as text. Either may be empty."""

    value: str
    interval: str


class ScoreRow(NamedTuple):
    """One source's scores."""

    source: str
    title: str
    cells: list[ScoreCell]


class ScoreTable(NamedTuple):
    """One measure, with a row for each source that has it."""

    title: str
    explanation: str
    columns: list[str]
    rows: list[ScoreRow]


def what_was_compared(scores: Scores) -> str:
    """Returns a sentence with the numbers of texts and users behind the scores."""
    return (
        f"{scores['texts']:,} of the {scores['texts_in_release']:,} synthetic texts, and as many from each other "
        f"source, were compared with {scores['held_out_texts']:,} texts by {scores['held_out_users']:,} held-out users "
        f"of the {scores['split']} split. Brackets hold 95% intervals."
    )


def tables_of(scores: Scores) -> list[ScoreTable]:
    """Returns a table for each measure."""
    sources = scores["sources"]
    tables = [
        _table(
            "Distance in meaning",
            f"The energy distance to the held-out texts, between embeddings by {scores['embedder']}. Lower is better.",
            {"distance": ("Distance", ".3f")},
            sources,
        ),
        *([_classifier_table(scores["classifier"])] if scores["classifier"] else []),
        _table(
            "Length in words",
            "The gap is the mean number of words to add or remove, to match the held-out texts' lengths.",
            _LENGTH_COLUMNS,
            sources,
        ),
        _table(
            "Diversity",
            "Over the same number of words for each source. Closer to the real texts is better, since nonsense is "
            "diverse too.",
            _DIVERSITY_COLUMNS,
            sources,
        ),
        _table(
            "Copies of training text",
            f"The share of texts that equal a training text, or hold {scores['passage_words']} words in a row of one. "
            "The held-out users show how often that happens without copying. It is no test of privacy.",
            _COPYING_COLUMNS,
            sources,
        ),
    ]
    return [table for table in tables if table.rows]


def as_text(scores: Scores) -> str:
    """Returns the tables and the verdict for a terminal."""
    lines = [what_was_compared(scores)]
    for table in tables_of(scores):
        grid = [[table.title, *table.columns]]
        grid += [[f"  {row.title}", *(" ".join(filter(None, cell)) for cell in row.cells)] for row in table.rows]
        first, *widths = (max(map(len, column)) for column in zip(*grid, strict=True))
        lines.append("")
        for title, *cells in grid:
            lines.append("   ".join([title.ljust(first), *map(str.rjust, cells, widths)]).rstrip())
    lines += ["", f"Verdict: {scores['verdict'].replace('_', ' ')}. {scores['headline']}", *scores["reasons"]]
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in scores["warnings"])])


def _classifier_table(classifier: Scores) -> ScoreTable:
    explanation = (
        "A logistic regression on TF-IDF features, trained on each source with the same settings, and tested on "
        f"{classifier['tested_texts']:,} texts by {classifier['tested_users']:,} held-out users. Macro-F1 gives each "
        f"label the same weight, and 100 is perfect. The commonest label is “{classifier['commonest_label']}”. "
        f"“All” is at most {classifier['max_training_texts']:,} random texts."
    )
    return _table("Training a classifier", explanation, _CLASSIFIER_COLUMNS, classifier["sources"])


def _table(title: str, explanation: str, columns: Mapping[str, tuple[str, str]], sources: Scores) -> ScoreTable:
    """`columns` has each field's title and format."""
    rows = [
        ScoreRow(name, _SOURCE_TITLES[name], [_cell(row, field, spec) for field, (_, spec) in columns.items()])
        for name, row in sources.items()
        if any(row[field] is not None for field in columns)
    ]
    return ScoreTable(title, explanation, [column for column, _ in columns.values()], rows)


def _cell(row: Scores, field: str, format_spec: str) -> ScoreCell:
    value, interval = row[field], row.get(f"{field}_interval")
    return ScoreCell(
        "" if value is None else format(value, format_spec),
        f"({interval[0]:{format_spec}} to {interval[1]:{format_spec}})" if interval else "",
    )
