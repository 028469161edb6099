"""The part of the pickle format that a state dict needs.

Python's own unpickler can be kept from running code, but not from spending any amount of memory on a memo index, or
of time and stack on hashing a nested key.
"""

import pickletools
from collections.abc import Callable
from typing import Any

_VALUES = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def unpickle(data: bytes, find: Callable[[str, str], Any], persistent: Callable[[Any], Any]) -> Any:
    """`find` gives what stands for a module's attribute; only what it gives can be called."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def take(count: int | None = None) -> list[Any]:
        """The last `count` values, or those after the last mark."""
        start = marks.pop() if count is None else len(stack) - count
        values, stack[start:] = stack[start:], []
        return values

    argument: Any
    for opcode, argument, _ in pickletools.genops(data):
        match name := opcode.name:
            case _ if name in _VALUES:
                stack.append(argument)
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if name == "EMPTY_DICT" else [])
            case "MARK":
                marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(take(None if name == "TUPLE" else int(name[-1]))))
            case "APPEND" | "APPENDS":
                items = take(1 if name == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = take(2 if name == "SETITEM" else None)
                # Weights have names, so entries under other keys are of no use.
                stack[-1].update(pair for pair in zip(items[::2], items[1::2], strict=True) if type(pair[0]) is str)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                path = argument.split(" ", 1) if name == "GLOBAL" else take(2)
                if any(type(part) is not str for part in path):
                    raise ValueError("a name is not text")
                stack.append(find(*path))
            case "BINPERSID":
                stack.append(persistent(stack.pop()))
            case "REDUCE":
                function, arguments = take(2)
                stack.append(function(*arguments))
            case "BUILD":
                stack.pop()  # A state dict's attributes are not needed.
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"it uses the pickle instruction {name}")
    return stack.pop()
