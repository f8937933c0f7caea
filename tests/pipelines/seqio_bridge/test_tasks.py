"""The Tasks with inputs and targets, and scoring, against t5's own GLUE and against the metrics' libraries."""

import json
import math
import pickle
import random
import statistics
import subprocess
import sys

import pytest

from pipelines.dataset import DataError, Example, Message
from pipelines.dataset.writer import write_dataset
from pipelines.prepare import prepare
from pipelines.seqio_bridge.registry import seqio_task
from pipelines.seqio_bridge.scoring import require_scoring, score

WORDS = ["the", "The", "pub", "is", "near", "a", "river,", "cheap", "£20-25", "food", "."]
RANDOM = random.Random(0)


def sentence(shortest, longest):
    return " ".join(RANDOM.choices(WORDS, k=RANDOM.randint(shortest, longest)))


def chat(*turns):
    """The assistant has the last word, if the number of turns is even."""
    return Example("-", messages=tuple(Message(["user", "assistant"][n % 2], turn) for n, turn in enumerate(turns)))


REFERENCES = {f"table {n}": [sentence(12, 20) for _ in range(1 + n % 4)] for n in range(24)}
CHATS = [chat(prompt, reference) for prompt, references in REFERENCES.items() for reference in references]
RANDOM.shuffle(CHATS)
NUMBER_OF = {example.messages[0].content: number for number, example in enumerate(CHATS)}
# Short enough that a reference of length 0 would be the closest.
ANSWERS = {prompt: " ".join(texts[-1].split()[:4]) + " " + sentence(1, 3) for prompt, texts in REFERENCES.items()}
LONG_CHATS = [chat("Hi", "Hello", "Where?", "Here", "Thanks"), chat("Hey", "Hello", "Where?", "There"), chat("Alone")]


@pytest.fixture
def seqio():
    import seqio

    yield seqio
    seqio.TaskRegistry.reset()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    write_dataset(folder / "chats", {"train": {"a": CHATS}, "validation": {"b": LONG_CHATS}, "test": {"c": CHATS}}, "p")
    labelled = [Example("a", label="spam"), Example("b", label="ham", fields={"text_pair": "c"})]
    write_dataset(folder / "labels", {"train": {"a": labelled * 2}}, "person")
    write_dataset(folder / "some labels", {"train": {"a": [*labelled, "d"]}}, "person")
    return folder


def rows(task, split, **options):
    return list(task.get_dataset(None, split, shuffle=False, **options).as_numpy_iterator())


def texts(task, split, **options):
    found = rows(task, split, **options)
    return [(row["inputs_pretokenized"].decode(), row["targets_pretokenized"].decode()) for row in found]


def evaluate(seqio, task, split, answer):
    """seqio's own evaluation, of a model that gives `answer(inputs)`."""
    evaluator = seqio.Evaluator(task.name, seqio.EncDecFeatureConverter(pack=False), split)
    encode = task.output_features["targets"].vocabulary.encode
    tokens = [encode(answer(inputs)) for inputs, _ in texts(task, split)]
    outputs = [(number, ids + [0] * (max(map(len, tokens)) - len(ids))) for number, ids in enumerate(tokens)]
    return evaluator.evaluate(compute_metrics=True, predict_fn=lambda _: outputs)[0].result()[task.name]


@pytest.mark.parametrize("name", ["sst2", "mnli", "qqp", "qnli"])
def test_a_glue_task_is_the_one_that_t5_makes_of_tfds(seqio, save, tmp_path, name):
    import tensorflow as tf
    from t5.data import glue_utils
    from tensorflow_datasets.text.glue import Glue

    config = Glue.builder_configs[name]
    given = [
        {**{feature: f"{feature} {label}" for feature in config.text_features}, "label": label, "idx": label}
        for label in range(len(config.label_classes))
    ]
    prepare("task", save("train.jsonl", "\n".join(map(json.dumps, given))), tmp_path / "out", task=name)
    raw = tf.data.Dataset.from_tensor_slices({key: [row[key] for row in given] for key in given[0]})
    theirs = glue_utils.get_glue_text_preprocessor(config)(raw).as_numpy_iterator()
    task = seqio_task(name, tmp_path / "out", seqio.ByteVocabulary())
    ours = texts(task, "train")
    assert sorted(ours) == sorted((row["inputs"].decode(), row["targets"].decode()) for row in theirs)
    assert [task.postprocess_fn(label) for label in [*config.label_classes, "other"]] == [*range(len(given)), -1]
    predictions = {number: label for number, (_, label) in enumerate(ours)} | {0: "other"}
    assert score(tmp_path / "out", "train", "classification", predictions) == {
        "accuracy": pytest.approx(100 * (len(given) - 1) / len(given))
    }


def test_any_labelled_dataset_is_a_classification_task(folder, seqio):
    task = seqio_task("labels", folder / "labels", seqio.ByteVocabulary())
    assert texts(task, "train") == [("a", "spam"), ("b\n\nc", "ham")] * 2
    assert evaluate(seqio, task, "train", lambda _: "ham") == {"accuracy": 50}
    assert score(folder / "labels", "train", "classification", {3: "ham", 0: "spam", 1: "eggs", 2: "spam"}) == {
        "accuracy": 75
    }
    assert list(seqio_task("plain", folder / "some labels", seqio.ByteVocabulary()).output_features) == ["targets"]
    asked = seqio_task("asked", folder / "some labels", seqio.ByteVocabulary(), kind="classification")
    assert texts(asked, "train") == [("a", "spam"), ("b\n\nc", "ham")]


def test_a_chat_task_trains_on_every_reference_and_is_tested_once_on_each_prompt(folder, seqio):
    task = seqio_task("chats", folder / "chats", seqio.ByteVocabulary())
    assert texts(task, "train") == [tuple(turn.content for turn in example.messages) for example in CHATS]
    held_out = [row for index in range(2) for row in rows(task, "test", shard_info=seqio.ShardInfo(index, 2))]
    assert len(held_out) == pickle.loads(pickle.dumps(task.source)).num_input_examples("test") == len(REFERENCES)
    assert {row["inputs_pretokenized"].decode(): sorted(map(bytes.decode, row["answers"])) for row in held_out} == {
        prompt: sorted(references) for prompt, references in REFERENCES.items()
    }
    assert texts(task, "validation") == [
        ("user: Hi\n\nassistant: Hello\n\nuser: Where?", "Here"),
        ("user: Hey\n\nassistant: Hello\n\nuser: Where?", "There"),
    ]
    predictions = {NUMBER_OF[prompt]: answer for prompt, answer in ANSWERS.items()}
    assert evaluate(seqio, task, "test", ANSWERS.get) == score(folder / "chats", "test", "chat", predictions)


@pytest.mark.parametrize("count", [24, 5])
def test_bleu_and_rouge_are_those_of_their_libraries_for_uneven_references(folder, count):
    import sacrebleu
    from rouge_score.rouge_scorer import RougeScorer

    prompts = list(REFERENCES)[:count]
    answers, references = [ANSWERS[prompt] for prompt in prompts], [REFERENCES[prompt] for prompt in prompts]

    def bleu(fill):
        streams = [[texts[n] if texts[n:] else fill(texts) for texts in references] for n in range(4)]
        return sacrebleu.corpus_bleu(answers, streams, tokenize="intl").score

    scorer = RougeScorer(["rouge1", "rouge2", "rougeLsum"])
    best = [
        scorer.score_multi([text.replace(" . ", " .\n") for text in texts], answer.replace(" . ", " .\n"))
        for answer, texts in zip(answers, references, strict=True)
    ]
    expected = {name: 100 * statistics.mean(scores[name].fmeasure for scores in best) for name in best[0]}
    expected["bleu"] = bleu(lambda texts: texts[0])  # a second copy of a reference changes nothing
    assert bleu(lambda _: "") > 1.5 * expected["bleu"] > 1

    predictions = {NUMBER_OF[prompt]: ANSWERS[prompt] for prompt in prompts}
    result = score(folder / "chats", "test", "chat", predictions)
    assert result == pytest.approx(expected, abs=1e-9)
    assert score(folder / "chats", "test", "chat", dict(reversed(predictions.items()))) == result


def test_a_case_worked_by_hand(tmp_path):
    examples = [chat("p", "a b c d e f g h"), chat("q", "w x y z"), chat("q", "k l"), chat("r", "m n")]
    write_dataset(tmp_path, {"test": {"a": examples}}, "person")
    # Every n-gram is right, in 8 words against 14. The F-measures are 2/3 or 3/5, then 1 and 0.
    assert score(tmp_path, "test", "chat", {0: "a b c d", 2: "w x y z", 3: ""}) == pytest.approx(
        {"bleu": 100 * math.exp(1 - 14 / 8), "rouge1": 500 / 9, "rouge2": 160 / 3, "rougeLsum": 500 / 9}
    )


@pytest.mark.parametrize(
    ("name", "split", "kind", "predictions", "message"),
    [
        ("chats", "test", "chat", {}, "no predictions"),
        ("chats", "test", "chat", {len(CHATS): "a"}, f"no example {len(CHATS)} "),
        ("chats", "test", "chat", dict.fromkeys(range(len(CHATS)), "a"), "have one prompt"),
        ("chats", "validation", "chat", {2: "a"}, "Example 2 .* no assistant's turn"),
        ("chats", "test", "summary", {0: "a"}, "no kind of task 'summary'"),
        ("some labels", "train", "classification", {0: "a", 2: "a"}, "Example 2 .* has no label"),
    ],
)
def test_predictions_that_cannot_be_scored_are_refused(folder, name, split, kind, predictions, message):
    with pytest.raises(DataError, match=message):
        score(folder / name, split, kind, predictions)


def test_a_missing_package_is_named_with_its_remedy(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "t5", None)
    with pytest.raises(DataError, match=r"need t5\. Run `make install-tasks`"):
        require_scoring()
    with pytest.raises(DataError, match="need t5"):
        seqio_task("chats", folder / "chats", "vocabulary")


def test_the_check_imports_nothing_heavy():
    script = "import sys; from pipelines.seqio_bridge.scoring import *; require_scoring(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"tensorflow", "seqio", "t5", "apache_beam", "sklearn"} & set(loaded)
