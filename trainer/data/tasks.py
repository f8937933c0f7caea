"""Turns an example into the tokens and the loss mask that a task trains on, from that example alone.

`Task` is a closed set. Code that must differ by task branches on its `kind`, which is the config's `task.kind`.
"""

from typing import assert_never

from trainer.config import CoreConfig
from trainer.data.base_task import Pick, pick_first
from trainer.data.chat_task import ChatTask
from trainer.data.classification_task import ClassificationTask, with_label
from trainer.data.text_task import TextTask
from trainer.data.whole_text_task import WholeTextTask
from trainer.models.tokenizer import Tokenizer

__all__ = ["ChatTask", "ClassificationTask", "Pick", "Task", "TextTask", "pick_first", "task_for", "with_label"]

Task = TextTask | ChatTask | ClassificationTask


def task_for(config: CoreConfig, tokenizer: Tokenizer) -> Task:
    """Returns the task that a config asks for."""
    settings, length = config.task, config.model.sequence_length
    match settings.kind:
        case "text" if settings.learns_whole_texts:
            return WholeTextTask(tokenizer, length, settings.labels, settings.conversations)
        case "text":
            return TextTask(tokenizer, length)
        case "chat":
            return ChatTask(tokenizer, length, settings.template, settings.date)
        case "classification":
            assert settings.labels, "the config requires them"
            return ClassificationTask(tokenizer, length, settings.labels)
        case _:
            assert_never(settings.kind)
