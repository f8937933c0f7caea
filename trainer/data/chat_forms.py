"""The forms in which a conversation is offered to a chat template: as it is, and then as stricter templates need it."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from pipelines.dataset import Example, Message
from trainer.models.chat_template import ASSISTANT, SYSTEM, TOOL, USER, ChatInput

_KNOWN_ROLES = (USER, ASSISTANT, SYSTEM, TOOL)


def forms_of(example: Example) -> Iterator[ChatInput]:
    """Yields the conversation as it is, and then each other form that a template may take where it refuses that."""
    # A role is text from the data too, so only the known ones reach the template.
    turns = [turn if turn.role in _KNOWN_ROLES else turn._replace(role=USER) for turn in example.messages or ()]
    context = {"tools": list(example.tools or ()) or None, "documents": list(example.documents or ()) or None}
    offered = []
    for messages in _message_lists(turns):
        if messages not in offered:
            offered.append(messages)
            yield {"messages": messages, **context}


def _message_lists(turns: list[Message]) -> Iterator[list[dict[str, Any]]]:
    for arrangement in (turns, _join_consecutive_turns(turns)):
        yield [turn.to_json() for turn in arrangement]
        if any(turn.tool_calls for turn in turns):
            yield [turn.to_json() for turn in _with_short_ids(arrangement)]
            yield [turn.to_json() for turn in _one_call_a_turn(arrangement)]
            yield [_with_arguments_as_text(turn) for turn in arrangement]


def _join_consecutive_turns(turns: Sequence[Message]) -> list[Message]:
    """Returns each speaker's consecutive turns as one. Results that name their calls stay apart."""
    joined = []
    for (role, call_id), group in itertools.groupby(turns, lambda turn: (turn.role, turn.tool_call_id)):
        consecutive = list(group)
        content = "\n\n".join(turn.content for turn in consecutive if turn.content)
        calls = [call for turn in consecutive for call in turn.tool_calls]
        joined.append(Message(role, content, tool_calls=calls, tool_call_id=call_id, name=consecutive[0].name))
    return joined


def _with_short_ids(turns: Sequence[Message]) -> list[Message]:
    """Returns the turns with ids of nine letters and digits, as Mistral's templates demand."""
    unanswered: list[tuple[str | None, str]] = []  # the old and the new id of each call of the latest turn with any
    renamed = []
    for turn in turns:
        if turn.tool_calls:
            unanswered = [(call.id, _short_id(call.id or repr((n, call)))) for n, call in enumerate(turn.tool_calls)]
            calls = [call._replace(id=new) for call, (_, new) in zip(turn.tool_calls, unanswered, strict=True)]
            turn = turn._replace(tool_calls=calls)
        elif turn.role == TOOL and unanswered:
            _, new_id = unanswered.pop(_position_of_call([old for old, _ in unanswered], turn))
            turn = turn._replace(tool_call_id=new_id)
        elif turn.role == TOOL:
            turn = turn._replace(tool_call_id=_short_id(turn.tool_call_id or ""))
        renamed.append(turn)
    return renamed


def _short_id(long_id: str) -> str:
    return hashlib.sha256(ascii(long_id).encode()).hexdigest()[:9]


def _one_call_a_turn(turns: Sequence[Message]) -> list[Message]:
    """Returns the turns with parallel calls made one after another, each before its result, as Llama 3 demands."""
    split: list[Message] = []
    waiting: list[Message] = []
    for turn in turns:
        if turn.role == TOOL and waiting:
            split += [waiting.pop(_position_of_call([one.tool_calls[0].id for one in waiting], turn)), turn]
            continue
        split += waiting
        waiting = []
        if len(turn.tool_calls) > 1:
            contents = itertools.chain([turn.content], itertools.repeat(""))
            waiting = [Message(turn.role, next(contents), tool_calls=[call]) for call in turn.tool_calls]
        else:
            split.append(turn)
    return split + waiting


def _position_of_call(call_ids: list[str | None], result: Message) -> int:
    """Returns which of the unanswered calls a result answers: the one that it names, or else the first."""
    return call_ids.index(result.tool_call_id) if result.tool_call_id in call_ids else 0


def _with_arguments_as_text(turn: Message) -> dict[str, Any]:
    """Returns the turn with each call's arguments as a JSON string, as DeepSeek's templates demand."""
    message = turn.to_json()
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return message
