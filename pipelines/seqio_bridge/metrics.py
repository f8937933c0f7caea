"""t5's BLEU and ROUGE, for any number of references per prediction.

In both metrics, `targets` holds a list of references for each prediction. For `rougeLsum`, a sentence ends at a line
break or at " . ".
"""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from unittest import mock

from rouge_score.scoring import AggregateScore, Score
from t5.evaluation import metrics as t5_metrics


def bleu(targets: Sequence[Sequence[str]], predictions: Sequence[str]) -> dict[str, float]:
    """Returns the BLEU score of all the predictions together."""
    # t5 takes a list of all the first references, one of all the second, and so on. The gaps are None, which sacrebleu
    # skips. An empty string would be a reference of length 0, and would spare a short prediction its brevity penalty.
    references_by_position = [list(references) for references in itertools.zip_longest(*targets)]
    return t5_metrics.bleu(references_by_position, list(predictions))


def rouge(targets: Sequence[Sequence[str]], predictions: Sequence[str]) -> dict[str, float]:
    """Returns each ROUGE score: the mean, over the predictions, of the best F-measure against any reference.

    t5 takes one reference per prediction, and reports the median of a random bootstrap. It has no option to change
    either, so it is given every pair of a reference and its prediction, and its aggregator is replaced during the call.
    """
    all_references: list[str] = []
    repeated_predictions: list[str] = []
    for prediction, references in zip(predictions, targets, strict=True):
        all_references.extend(references)
        repeated_predictions.extend([prediction] * len(references))
    aggregator = _MeanOfBest([len(references) for references in targets])
    with mock.patch.object(t5_metrics, "scoring", SimpleNamespace(BootstrapAggregator=lambda: aggregator)):
        return t5_metrics.rouge(all_references, repeated_predictions)


class _MeanOfBest:
    """A stand-in for rouge_score's BootstrapAggregator that averages each prediction's best score.

    The scores of one prediction must be added one after another. `reference_counts` says how many each has.
    """

    def __init__(self, reference_counts: Sequence[int]) -> None:
        self._bounds = list(itertools.pairwise(itertools.accumulate(reference_counts, initial=0)))
        self._scores_by_metric: dict[str, list[Score]] = {}

    def add_scores(self, scores: Mapping[str, Score]) -> None:
        for metric, score in scores.items():
            self._scores_by_metric.setdefault(metric, []).append(score)

    def aggregate(self) -> dict[str, AggregateScore]:
        means = {}
        for metric, scores in self._scores_by_metric.items():
            best_scores = [max(scores[start:end], key=lambda score: score.fmeasure) for start, end in self._bounds]
            # A Score is a tuple of precision, recall and F-measure, and each of them is averaged.
            mean = Score(*map(statistics.fmean, zip(*best_scores, strict=True)))
            means[metric] = AggregateScore(low=mean, mid=mean, high=mean)
        return means
