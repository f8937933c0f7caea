"""Writes a release's model card: its guarantee in plain words and in full, its score, and how to load it."""

from typing import Any

from trainer.data.whole_text_task import LABEL_PREFIX
from trainer.runs.statement import Statement
from trainer.runs.wording.card import render_card
from trainer.training.scoring import MAX_LOSS_GAIN


def model_card(statement: Statement, **model_facts: Any) -> str:
    """Returns the card as it is released. `model_facts` are what the template needs to know of the weights."""
    constants = {"max_loss_gain": MAX_LOSS_GAIN, "label_prefix": LABEL_PREFIX}
    return render_card("trainer.training", "model_card.md.jinja", statement, **constants, **model_facts)
