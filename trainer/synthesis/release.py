"""Writes the release of synthetic data, which holds nothing but samples, public settings and the guarantee."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from trainer.description import Description
from trainer.errors import TrainingError
from trainer.inference.embedding import DEFAULT_EMBEDDER
from trainer.models.locate import local_folder
from trainer.privacy.risk import risk_of
from trainer.runs.sealing import new_release, seal, statement_of
from trainer.runs.statement import SyntheticData
from trainer.runs.verification import check_release
from trainer.runs.wording.card import render_card
from trainer.synthesis.data_file import Row, columns_for, read_data, row_of, write_data
from trainer.synthesis.folder import SynthesisFolder, SynthesisSpec
from trainer.synthesis.options import DataFormat
from trainer.synthesis.pool import Sample, SamplePool, decoding_settings
from trainer.synthesis.source import SourceModel

_ROWS_SHOWN = 5
# Above this share of texts that were cut, the result has a warning.
_MAX_SHARE_CUT = 0.2


class Selection(NamedTuple):
    """The samples that are to be published."""

    pool: SamplePool
    # Whether each sample is kept, by its number.
    is_kept: np.ndarray
    # The number of clusters that the users voted on, if they did.
    clusters: int | None = None

    def batches(self) -> Iterator[list[Sample]]:
        """Yields the kept samples, a file at a time, sorted by number so that the short ones do not come first."""
        for batch in self.pool.batches():
            yield sorted(sample for sample in batch if self.is_kept[sample.number])


def write_release(
    folder: SynthesisFolder, spec: SynthesisSpec, source: SourceModel, selection: Selection, data_format: DataFormat
) -> None:
    """Writes the data, its card and its statement."""
    task, data = source.task, _describe_data(spec, source, selection, f"data.{data_format}")
    fields = {"not_covered": spec.not_covered, "settings": source.statement.settings, "synthetic": data, "files": {}}
    statement = statement_of(spec.charges, spec.date, **fields)
    card = render_card("trainer.synthesis", "data_card.md.jinja", statement, data=data, columns=columns_for(task))
    with new_release(folder) as release:
        batches = ([row_of(sample, task) for sample in batch] for batch in selection.batches())
        write_data(release / data.file, data_format, columns_for(task), batches)
        seal(release, statement, card, Description())


def describe_release(folder: SynthesisFolder, data_format: DataFormat) -> dict[str, Any]:
    """Checks the finished release, and returns the command's result."""
    remedy = f"Delete {folder.release} and repeat this command, which writes the same texts again at no cost."
    try:
        statement, _ = check_release(folder.release)
    except TrainingError as error:
        raise TrainingError(f"{error} Or: {remedy}") from None
    data = statement.synthetic
    if data is None or data.file != f"data.{data_format}":
        raise TrainingError(f"{folder.release} is finished, and in another format. {remedy}")
    rows: Iterator[Row] = read_data(folder.release / data.file)
    return {
        **statement.model_dump(include={"guarantee", "why_no_guarantee", "unit", "level", "epsilon", "delta"}),
        "risk": risk_of(statement.charges),
        "votes_epsilon": sum(charge.epsilon or 0.0 for charge in statement.charges if charge.kind == "votes"),
        **data.model_dump(include={"count", "labels", "shares", "cut", "sampled", "clusters"}),
        "first_rows": list(itertools.islice(rows, _ROWS_SHOWN)),
        "data": str(folder.release / data.file),
        "release": str(folder.release),
        "out": str(folder.root),
        "warnings": _warnings(data),
    }


def _describe_data(spec: SynthesisSpec, source: SourceModel, selection: Selection, file: str) -> SyntheticData:
    options, labels = spec.options, source.task.labels
    counts: collections.Counter[int] = collections.Counter()
    cut = 0
    for sample in itertools.chain.from_iterable(selection.batches()):
        counts[sample.label_number] += 1
        cut += sample.is_cut
    embedder = options.embedder or DEFAULT_EMBEDDER
    settings = decoding_settings(options, source.task, spec.seed)._asdict()
    return SyntheticData(
        file=file,
        count=counts.total(),
        labels={label: counts[number] for number, label in enumerate(labels)},
        shares=_origin_of_shares(spec) if labels else None,
        cut=cut,
        sampled=len(selection.is_kept),
        clusters=selection.clusters,
        embedder=embedder if selection.clusters and not local_folder(embedder) else None,
        sampling={
            name: settings[name] for name in ("temperature", "top_p", "top_k", "repetition_penalty", "max_new_tokens")
        },
    )


def _origin_of_shares(spec: SynthesisSpec) -> Any:
    if spec.options.shares:
        return "given"
    return "votes" if spec.votes else "equal"


def _warnings(data: SyntheticData) -> list[str]:
    if data.cut <= _MAX_SHARE_CUT * data.count:
        return []
    return [
        f"{data.cut:,} of {data.count:,} texts were cut after {data.sampling['max_new_tokens']:,} tokens, before the "
        "model ended them. If the real texts are longer, train with a larger `model.sequence_length`."
    ]
