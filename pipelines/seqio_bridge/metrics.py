"""t5's BLEU and ROUGE, for any number of references to each prediction. `targets` holds a list of them for each."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from unittest import mock

from rouge_score.scoring import AggregateScore, Score
from t5.evaluation import metrics as t5_metrics


def bleu(targets: Sequence[Sequence[str]], predictions: Sequence[str]) -> dict[str, float]:
    """t5 wants a list of all the first references, one of all the second, and so on.

    The gaps are None, which sacrebleu skips. An empty string would be a reference of length 0, and spare a short
    prediction its brevity penalty.
    """
    return t5_metrics.bleu([list(stream) for stream in itertools.zip_longest(*targets)], list(predictions))


def rouge(targets: Sequence[Sequence[str]], predictions: Sequence[str]) -> dict[str, float]:
    """The mean, over the predictions, of the best F-measure against any reference.

    t5 takes one reference, and reports the median of a random bootstrap. It has no option for either, so it
    scores every pair, and its aggregator is replaced during the call.
    """
    aggregator = _MeanOfBest([len(references) for references in targets])
    repeated = [prediction for prediction, references in zip(predictions, targets, strict=True) for _ in references]
    with mock.patch.object(t5_metrics, "scoring", SimpleNamespace(BootstrapAggregator=lambda: aggregator)):
        return t5_metrics.rouge(list(itertools.chain.from_iterable(targets)), repeated)


class _MeanOfBest:
    """Takes the scores of each prediction's references in a row. `counts` says how many each has."""

    def __init__(self, counts: Sequence[int]) -> None:
        self._bounds = list(itertools.pairwise(itertools.accumulate(counts, initial=0)))
        self._scores: dict[str, list[Score]] = {}

    def add_scores(self, scores: Mapping[str, Score]) -> None:
        for name, score in scores.items():
            self._scores.setdefault(name, []).append(score)

    def aggregate(self) -> dict[str, AggregateScore]:
        means = {}
        for name, scores in self._scores.items():
            best = [max(scores[start:end], key=lambda score: score.fmeasure) for start, end in self._bounds]
            mean = Score(*map(statistics.fmean, zip(*best, strict=True)))
            means[name] = AggregateScore(low=mean, mid=mean, high=mean)
        return means
