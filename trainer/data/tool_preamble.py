"""Extends a chat template that leaves out tool calls, their results or tool definitions, so that it prints them.

The extension is Jinja that goes before the template, and rewrites those parts as the text of ordinary turns, in the
layout of Hermes and Qwen. A release carries it. Which parts it covers is found on made-up conversations, so it says
nothing about the data. It changes no conversation without tools, and keeps to the Jinja that llama.cpp runs.
"""

from collections.abc import Sequence

from pipelines.dataset import Example, Message, ToolCall
from trainer.data.chat_forms import forms_of
from trainer.models.chat_template import ASSISTANT, SYSTEM, TOOL, USER, ChatTemplate

# Words that no template has of its own, so that finding one in its output shows that it printed that part.
QUESTION, ANSWER, CALL_NAME, ARGUMENT, RESULT, CALL_ID = "Qqq", "Aaa", "nnn_nnn", "Vvv", "Rrr", "Iiiiiiiii"
_DESCRIPTION, _INSTRUCTION = "Ddd", "Sss"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
TRIAL_TOOLS = ({"type": "function", "function": {"name": "find", "description": _DESCRIPTION, "parameters": _SCHEMA}},)
TRIAL_CALL = Message(ASSISTANT, "", tool_calls=[ToolCall(CALL_NAME, {"key": ARGUMENT}, CALL_ID)])
TRIAL_RESULT = Message(TOOL, RESULT, tool_call_id=CALL_ID, name="find")

_CALLS = r"""
{%- if messages | selectattr('tool_calls') | list -%}
  {%- set usertune = namespace(turns=[], text='') -%}
  {%- for turn in messages -%}
    {%- if turn.tool_calls -%}
      {%- set usertune.text = turn.content or '' -%}
      {%- for call in turn.tool_calls -%}
        {%- set function = call.function or call -%}
        {%- set arguments = function.arguments if function.arguments is string else function.arguments | tojson -%}
        {%- set usertune.text = usertune.text ~ ('\n' if usertune.text else '') ~ '<tool_call>\n{"name": '
            ~ (function.name | tojson) ~ ', "arguments": ' ~ arguments ~ '}\n</tool_call>' -%}
      {%- endfor -%}
      {%- set usertune.turns = usertune.turns + [{'role': turn.role, 'content': usertune.text}] -%}
    {%- else -%}
      {%- set usertune.turns = usertune.turns + [turn] -%}
    {%- endif -%}
  {%- endfor -%}
  {%- set messages = usertune.turns -%}
{%- endif -%}
"""
# Results in a row, and a user's turn after them, become one turn, since such templates want the speakers to alternate.
_RESULTS = r"""
{%- if messages | selectattr('role', 'equalto', 'tool') | list -%}
  {%- set usertune = namespace(turns=[], text='') -%}
  {%- for turn in messages -%}
    {%- if turn.role == 'tool' -%}
      {%- set usertune.text = usertune.text ~ ('\n' if usertune.text else '')
          ~ '<tool_response>\n' ~ (turn.content or '') ~ '\n</tool_response>' -%}
    {%- elif usertune.text and turn.role == 'user' -%}
      {%- set usertune.turns = usertune.turns + [{'role': 'user', 'content': usertune.text ~ '\n' ~ turn.content}] -%}
      {%- set usertune.text = '' -%}
    {%- elif usertune.text -%}
      {%- set usertune.turns = usertune.turns + [{'role': 'user', 'content': usertune.text}, turn] -%}
      {%- set usertune.text = '' -%}
    {%- else -%}
      {%- set usertune.turns = usertune.turns + [turn] -%}
    {%- endif -%}
  {%- endfor -%}
  {%- set messages = usertune.turns + ([{'role': 'user', 'content': usertune.text}] if usertune.text else []) -%}
{%- endif -%}
"""
_DEFINITIONS = r"""
{%- if tools -%}
  {%- set usertune = namespace(text='You can call these functions:\n<tools>\n') -%}
  {%- for tool in tools -%}
    {%- set usertune.text = usertune.text ~ (tool | tojson) ~ '\n' -%}
  {%- endfor -%}
  {%- set usertune.text = usertune.text ~ '</tools>\nTo call one, write:\n<tool_call>\n'
      ~ '{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>' -%}
  {%- if messages[0].role == 'system' -%}
    {%- set messages = [{'role': 'system', 'content': messages[0].content ~ '\n\n' ~ usertune.text}] + messages[1:] -%}
  {%- else -%}
    {%- set messages = WITHOUT_SYSTEM_TURN -%}
  {%- endif -%}
{%- endif -%}
"""
_IN_A_NEW_SYSTEM_TURN = "[{'role': 'system', 'content': usertune.text}] + messages"
_IN_THE_FIRST_TURN = (
    r"[{'role': messages[0].role, 'content': usertune.text ~ '\n\n' ~ messages[0].content}] + messages[1:]"
)
_OPENING = "{#- Added by usertune: writes the tool use that the template below leaves out as the text of turns. -#}"
# It strips no whitespace after it, which belongs to the template.
_CLOSING = "{#- The model's own template follows. #}\n"


def with_tool_use(template: ChatTemplate) -> ChatTemplate:
    """Returns a template that prints calls, results and definitions: this one, if it does so already."""
    question, answer = Message(USER, QUESTION), Message(ASSISTANT, ANSWER)
    if _prints(template, [question, TRIAL_CALL, TRIAL_RESULT, answer], CALL_NAME, ARGUMENT):
        blocks = []
    else:
        blocks = [_CALLS]
        results = [Message(TOOL, RESULT), Message(TOOL, ARGUMENT, tool_call_id=CALL_ID)]
        if not _prints(template, [question, answer, *results, question, answer], RESULT, ARGUMENT):
            blocks.append(_RESULTS)
    if not _prints(template, [question, answer], _DESCRIPTION) and not _prints(template, [question], _DESCRIPTION):
        has_system_turn = _prints(template, [Message(SYSTEM, _INSTRUCTION), question], _INSTRUCTION)
        place = _IN_A_NEW_SYSTEM_TURN if has_system_turn else _IN_THE_FIRST_TURN
        blocks.append(_DEFINITIONS.replace("WITHOUT_SYSTEM_TURN", place))
    if not blocks:
        return template
    extended = template.with_preamble("".join([_OPENING, *blocks, _CLOSING]))
    # If it is of no help, it is left off, or else each run that starts from the last one's release would add it again.
    words = (CALL_NAME, ARGUMENT, _DESCRIPTION)
    return extended if _prints(extended, [question, TRIAL_CALL, TRIAL_RESULT, answer], *words) else template


def render_trial(template: ChatTemplate, turns: Sequence[Message], has_tools: bool = True) -> str:
    """Returns the text of a made-up conversation, or "" if the template refuses it in every form."""
    example = Example("", messages=tuple(turns), tools=TRIAL_TOOLS if has_tools else None)
    return next(filter(None, map(template.render, forms_of(example))), "")


def _prints(template: ChatTemplate, turns: Sequence[Message], *words: str) -> bool:
    text = render_trial(template, turns)
    return all(word in text for word in words)
