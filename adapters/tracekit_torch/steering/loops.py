"""The loops of an app's code that are running when a pass over a loader begins, as its source shows them."""

import ast
import linecache
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from tracekit_torch.steering.marks import RunningLoops

_Loop = ast.For | ast.While


def running_loops(prefix: str) -> RunningLoops:
    """The loops around the caller, in the files whose paths begin with `prefix`."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    loops = [(loop, frame) for frame in frames if frame.f_code.co_filename.startswith(prefix) for loop in _loops(frame)]
    counts = tuple(count for loop, frame in loops for count in _counts(loop, frame))
    may_stop = any(isinstance(node, ast.Break | ast.Return) for loop, _ in loops for node in _own_nodes(loop))
    return RunningLoops(counts, may_stop)


def _loops(frame: FrameType) -> list[_Loop]:
    """The loops of the frame's function whose bodies it is in."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:
        return []
    loops = [node for node in ast.walk(tree) if isinstance(node, _Loop) and node.lineno >= frame.f_code.co_firstlineno]
    return [loop for loop in loops if loop.body[0].lineno <= frame.f_lineno <= (loop.end_lineno or 0)]


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """What is in `node`, without the loops and functions in it."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _Loop | ast.FunctionDef):
            yield child
            yield from _own_nodes(child)


def _counts(loop: _Loop, frame: FrameType) -> Iterator[int]:
    """The length of the `range` that a loop goes over, if it is made from variables."""
    for node in ast.walk(loop.iter) if isinstance(loop, ast.For) else ():
        if not (isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("range", "trange")):
            continue
        parts = [part for argument in node.args for part in ast.walk(argument)]
        calls_code = any(isinstance(part, ast.Call) and getattr(part.func, "id", None) != "int" for part in parts)
        if calls_code or not any(isinstance(part, ast.Name) for part in parts):
            continue
        names = frame.f_globals | dict(frame.f_locals)
        try:
            yield len(range(*(eval(ast.unparse(argument), names) for argument in node.args)))
        except Exception:  # Its variables have changed since the loop began.
            continue
