"""Reads a pickle of plain data by following its opcodes. It imports and calls nothing.

Python's own unpickler can be told which names to allow, but not how much to allocate or recurse.
"""

import dataclasses
import pickletools
from collections.abc import Callable, Mapping
from typing import IO, Any

# Their argument is their value.
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"),
    *("BINSTRING", "SHORT_BINSTRING"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class Forbidden(Exception):
    """The pickle names this callable or opcode, which has no stand-in."""


@dataclasses.dataclass(frozen=True)
class Name:
    """What a pickle calls a class or a function, as in "collections.OrderedDict"."""

    text: str


def load(
    stream: IO[bytes],
    stand_ins: Mapping[str, Callable[..., Any] | None],
    persistent: Callable[[Any], Any],
) -> Any:
    """One pickle. A name gives a `Name`, and a call of it gives what its stand-in makes.

    A malformed one raises ValueError, TypeError or LookupError.
    """
    stack: list[Any] = []
    below_marks: list[list[Any]] = []
    memo: dict[Any, Any] = {}

    def named(text: str) -> Name:
        if text not in stand_ins:
            raise Forbidden(text)
        return Name(text)

    for opcode, argument, _ in pickletools.genops(stream):
        code, items = opcode.name, []
        if code in ("TUPLE", "APPENDS", "SETITEMS"):
            items, stack = stack, below_marks.pop()
        elif count := _TUPLES.get(code) or {"APPEND": 1, "SETITEM": 2}.get(code):
            items = [stack.pop() for _ in range(count)][::-1]

        if code in _LITERALS or code in _CONSTANTS:
            stack.append(_CONSTANTS.get(code, argument))
        elif code in ("EMPTY_DICT", "EMPTY_LIST"):
            stack.append({} if code == "EMPTY_DICT" else [])
        elif code == "MARK":
            below_marks.append(stack)
            stack = []
        elif code.startswith("TUPLE"):
            stack.append(tuple(items))
        elif code in ("APPEND", "APPENDS"):
            list.extend(stack[-1], items)
        elif code in ("SETITEM", "SETITEMS"):
            dict.update(stack[-1], as_dict(zip(items[::2], items[1::2], strict=True)))
        elif code in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif code in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif code == "GLOBAL":
            stack.append(named(str(argument).replace(" ", ".")))
        elif code == "STACK_GLOBAL":
            stack.append(named(".".join([stack.pop(), stack.pop()][::-1])))
        elif code == "REDUCE":
            arguments, name = stack.pop(), stack.pop()
            if not (isinstance(name, Name) and (stand_in := stand_ins[name.text])):
                raise ValueError("it calls what is no function")
            if not isinstance(arguments, tuple) or len(arguments) > 16:
                raise ValueError(f"it calls {name.text} with other arguments than that takes")
            stack.append(stand_in(*arguments))
        elif code == "BINPERSID":
            stack.append(persistent(stack.pop()))
        elif code == "BUILD":  # An object's attributes, such as a state dict's `_metadata`.
            stack.pop()
        elif code not in ("PROTO", "FRAME", "STOP"):
            raise Forbidden(f"the opcode {code}")
    (value,) = stack
    return value


def as_dict(pairs: Any = ()) -> dict[str, Any]:
    """Only text is a key, since the hash of a nested tuple can take any time."""
    found = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise ValueError("a key is no text")
        found[key] = value
    return found
