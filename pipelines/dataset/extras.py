"""Lets a named tuple gain attributes without growing, so that programs which unpack or index it keep working."""

from typing import Any, NoReturn


class TupleWithExtras:
    """A base class, to be listed before a named tuple, for one that has further, optional attributes.

    The subclass declares each with an empty default, and takes it as a keyword. They count in comparisons, and survive
    `_replace`, copying and pickling.
    """

    def _set_extras(self, **extras: object) -> None:
        vars(self).update((name, value) for name, value in extras.items() if value)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"can't set {name!r}; use _replace")

    def __eq__(self, other: object) -> bool:
        has_same_items = super().__eq__(other)
        if has_same_items is not True:
            return has_same_items
        return vars(self) == getattr(other, "__dict__", {})

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()

    def __repr__(self) -> str:
        extras = "".join(f", {name}={value!r}" for name, value in vars(self).items())
        return f"{super().__repr__()[:-1]}{extras})"

    def _replace(self: Any, **changes: Any) -> Any:
        return type(self)(**(self._asdict() | vars(self) | changes))
