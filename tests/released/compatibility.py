"""Finds the changes that would break a user of the released version. Additions break nobody.

An interface is `{group: {member: facts}}`, where a group is a command, a function or a config section. The facts are:

    required   whether it must be given
    default    its value when it is not
    accepts    its allowed values, where "<int>" stands for any integer, and so on
    passed_by  "position", "keyword" or both
    position   its place among the positional arguments
    takes      how many values a command line argument takes
    value      the value of a constant
"""

_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "list", dict: "object"}


def breaking_changes(released, current):
    """Returns a sentence for each way in which the interface `current` breaks `released`."""
    changes = []
    for group, members in released.items():
        if group not in current:
            changes.append(f"{group} is gone")
            continue
        for name, facts in members.items():
            found = _changes_of_member(facts, current[group][name]) if name in current[group] else ["is gone"]
            changes += [f"{group}: {name} {change}" for change in found]
        for name, facts in current[group].items():
            if name not in members and facts.get("required"):
                changes.append(f"{group}: {name} is new and required")
    return changes


def _changes_of_member(before, now):
    if now.get("required") and not before.get("required"):
        yield "has become required"
    for fact in ("default", "position", "takes", "value"):
        is_now_repeatable = (fact, before.get(fact), now.get(fact)) == ("takes", "one", "one, repeatable")
        if fact in before and fact in now and now[fact] != before[fact] and not is_now_repeatable:
            yield f"changed `{fact}` from {before[fact]!r} to {now[fact]!r}"
    for way in before.get("passed_by", ()):
        if way not in now["passed_by"]:
            yield f"can no longer be passed by {way}"
    for value in before.get("accepts", ()):
        is_now_free_text = "<str>" in now["accepts"] and not value.startswith("<")
        if value not in now["accepts"] and not is_now_free_text:
            yield f"no longer accepts {value}"


def lost_fields(released, current):
    """Returns the fields of the JSON result `released` that `current` lacks, or has with another type."""
    return sorted(set(_fields(released)) - set(_fields(current)))


def _fields(value, name=""):
    """Yields `name` for each field at any depth, and also `name (type)` unless it is null."""
    yield name
    if value is not None:
        yield f"{name} ({_JSON_TYPES[type(value)]})"
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _fields(item, f"{name}.{key}".removeprefix("."))
    # A list of sentences, such as warnings, may well become empty.
    if isinstance(value, list):
        for item in value:
            if isinstance(item, dict):
                yield from _fields(item, f"{name}[]")
