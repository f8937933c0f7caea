"""Fills in the card of a model or of synthetic data. The templates beside this file are the parts that both have."""

import re
from typing import Any

import jinja2

from accounting import round_up
from trainer.privacy.risk import privacy_curve
from trainer.runs.card_layout import OWNER_MARK
from trainer.runs.statement import Statement
from trainer.runs.wording.opening import HOW_TO_READ_THE_LIMITS, RISK_TITLES, opening_of, provenance_of
from trainer.runs.wording.technical import GLOSSARY, uses_of

# What can begin Markdown, HTML or a formula in the middle of a line.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~$]")


def render_card(package: str, template: str, statement: Statement, **facts: Any) -> str:
    """Returns the card as it is released, from a template in a package. `facts` are what else that template needs."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(each, ".") for each in (package, "trainer.runs.wording")]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"up": lambda value: f"{round_up(value):g}", "as_text": _as_text}
    curve = privacy_curve(statement.charges) if statement.guarantee else None
    card = environment.get_template(template).render(
        facts,
        stated=statement,
        score=statement.score,
        settings=statement.settings,
        opening=opening_of([statement], [curve] if curve else []),
        risk_titles=RISK_TITLES,
        provenance=provenance_of(statement),
        how_to_read_the_limits=HOW_TO_READ_THE_LIMITS,
        uses=uses_of(statement.charges),
        glossary=GLOSSARY,
    )
    return card + OWNER_MARK


def _as_text(text: str) -> str:
    """Returns the text on one line, with whatever Markdown would act on as a character reference."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
