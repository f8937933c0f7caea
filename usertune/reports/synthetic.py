"""What a report on synthetic data shows."""

from typing import Any

from trainer.files import PathLike
from trainer.synthesis.quality.job import QualityOptions, check_finished
from usertune.reports import facts, quality_tables

_COLUMN_TITLES = {"held_out": "Real, held out", "synthetic": "Synthetic", "floor": "Starting model"}


def content_of_synthetic_data(path: PathLike, public: bool, options: QualityOptions) -> dict[str, Any]:
    """Returns the variables of the page's template. Only a private page has scores, or any text."""
    check_finished(path)
    (model,) = facts.read_public_facts([path])
    model.label = "These texts, and the model that wrote them"
    content: dict[str, Any] = {
        "template": "synthetic.html.jinja",
        "models": [model],
        "charts": {},
        "data": model.statement.synthetic,
    }
    if public:
        return content
    from trainer.synthesis.quality.workflow import stored_or_new  # No other page needs to run a model.

    quality = stored_or_new(path, options)
    model.folder = str(path)
    return content | {
        "scores": quality.scores,
        "what_was_compared": quality_tables.what_was_compared(quality.scores),
        "score_tables": quality_tables.tables_of(quality.scores),
        "shown": quality.shown,
        "column_titles": _COLUMN_TITLES,
    }
