"""Every kernel and operator schema of an ONNX Runtime build, as plain data. The worker loads this as a script."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any

_WORD = 8
_MAP_WORDS = 6  # the size of libstdc++'s std::map: a comparator, the tree's header node, and a count
_LONGEST_KERNEL_DEF = 64  # words


def registry() -> dict[str, Any]:
    from onnxruntime.capi import _pybind_state as state

    def parameters(formals: Any) -> list[tuple[str, str, str]]:
        return [(formal.name, formal.typeStr, formal.option.name) for formal in formals]

    schemas = [
        {
            "domain": s.domain,
            "op": s.name,
            "since": s.since_version,
            "deprecated": s.deprecated,
            "inputs": parameters(s.inputs),
            "outputs": parameters(s.outputs),
            "attributes": [
                (name, a.type.name, "Single" if a.required else "Optional") for name, a in s.attributes.items()
            ],
            "types": {c.type_param_str: list(c.allowed_type_strs) for c in s.type_constraints},
        }
        for s in state.get_all_operator_schema()
    ]
    return {"kernels": described(state.get_all_opkernel_def()), "schemas": schemas}


def described(kernels: list[Any]) -> list[dict[str, Any]]:
    """Describe the kernels, reading their host inputs and outputs from the memory of two maps in each KernelDef.

    No Python API has these. This needs a 64-bit Linux wheel. The maps' offset is found on Relu, where both are empty.
    The tests compare the result with real sessions.
    """
    plain = _address(next(kernel for kernel in kernels if kernel.op_name == "Relu"))
    at = next(
        n for n in range(_LONGEST_KERNEL_DEF) if all(_is_empty_map(plain + _WORD * (n + m)) for m in (0, _MAP_WORDS))
    )
    return [
        {
            "provider": k.provider,
            "domain": k.domain,
            "op": k.op_name,
            "versions": k.version_range,
            "types": k.type_constraints,
            "pinned": [list(_pinned(_word(_address(k), at + m + 1))) for m in (0, _MAP_WORDS)],
        }
        for k in kernels
    ]


def _word(address: int, index: int) -> int:
    return ctypes.c_size_t.from_address(address + _WORD * index).value


def _address(wrapper: object) -> int:
    """The address of the C++ object, which pybind11 stores after the two words of Python's object header."""
    return _word(id(wrapper), 2)


def _is_empty_map(header: int) -> bool:
    """A tree node is a colour, a parent, a left and a right child. An empty tree's header is its own two children."""
    return [_word(header, index) for index in (1, 2, 3)] == [0, header, header]


def _pinned(node: int) -> Iterator[int]:
    """The indices that a map pins to the host. Keys are indices, and the host's memory types are negative."""
    if node:
        yield from _pinned(_word(node, 2))
        if ctypes.c_int.from_address(node + 5 * _WORD).value < 0:
            yield _word(node, 4)
        yield from _pinned(_word(node, 3))
