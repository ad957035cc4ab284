"""A compiled function is traced rarely, and is never stale."""

import array
import copy
import dataclasses
import functools
import gc
import math
import sys
import types
from collections import namedtuple

import numpy as np
import pytest

import einloom as el
from einloom.core.script import MISS

FACTOR = 2
SETTINGS = {"shift": [0.0]}
ONE = el.ones(2)


def _helper(x):
    return x + SETTINGS["shift"][0]


def counted(function):
    traces = []

    def tracing(*args, **kwargs):
        traces.append(None)
        return function(*args, **kwargs)

    return el.jit(tracing), traces


def test_globals_and_their_items_are_guarded(monkeypatch):
    function, traces = counted(lambda x: _helper(x * FACTOR))
    assert function(ONE).tolist() == function(ONE).tolist() == [2, 2] and len(traces) == 1
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert function(ONE).tolist() == [3, 3]
    monkeypatch.setitem(SETTINGS, "shift", [1.0])
    assert function(ONE).tolist() == [4, 4]
    SETTINGS["shift"][0] = 2.0
    assert function(ONE).tolist() == [5, 5]


def test_cells_attributes_methods_and_arrays_are_guarded():
    class Scaler:
        __slots__ = ("inner",)
        power = 1

        def apply(self, x):
            return x * self.inner.gain**self.power

    scaler, bias, table = Scaler(), el.zeros(2), np.array([0.0])
    scaler.inner = types.SimpleNamespace(gain=2)
    function = el.jit(lambda x: scaler.apply(x) + bias + float(table[0]))
    assert function(ONE)[0].item() == 2
    scaler.inner.gain = 3
    assert function(ONE)[0].item() == 3
    Scaler.power = 2
    assert function(ONE)[0].item() == 9
    bias = el.ones(2)
    assert function(ONE)[0].item() == 10
    table[0] = 5
    assert function(ONE)[0].item() == 15


def test_reached_tensors_are_read_and_written_at_each_call():
    total, array = el.zeros(2), np.ones(2, np.float32)
    function, traces = counted(lambda: total.add_(array) * 1)
    function()
    array *= 10
    total[0] = 100
    assert function().tolist() == total.tolist() == [110, 11] and len(traces) == 1


def test_floats_are_run_time_values_until_python_reads_them():
    function, traces = counted(lambda x, k: x * (1 - k / 2) if k > 0 else x)
    assert [function(ONE, k)[0].item() for k in (1.0, 4.0, np.float64(6))] == [0.5, -1, -2] and len(traces) == 1
    assert function(ONE, -1.0) is ONE and len(traces) == 2
    reading, traces = counted(lambda x, k: x * math.sqrt(k) * np.float64(2) * np.sqrt(k))
    assert [reading(ONE, k)[0].item() for k in (4.0, 9.0, 4.0)] == [8, 18, 8] and len(traces) == 2


def test_eager_numbers_compile_nothing():
    x = el.ones(5, dtype=el.int32)
    for repeat, numbers in enumerate(([7], range(8, 40))):
        before = el.cache_info()
        for n in numbers:
            assert ((x + n) * (n + 0.5)).clamp(max=n * 1e3)[0].item() == (1 + n) * (n + 0.5)
        assert not repeat or el.cache_info() == before


def test_static_arguments_select_versions_and_the_sixteenth_is_logged(caplog):
    function = el.jit(lambda x, mode, count: x * count if mode else x)
    assert function(ONE.bool(), True, count=True).dtype is el.bool
    assert [function(ONE, "yes", count=n)[0].item() for n in range(17)] == list(range(17))
    assert [record.getMessage().count("argument 'count' changed") for record in caplog.records] == [1]


def test_results_are_fresh_unless_they_alias_an_input():
    function = el.jit(lambda x: (x + 1, x.clone(), el.zeros(2), el.tensor([1.0, 1.0]).add_(1), x[1:]))
    x = el.ones(2)
    kept = [function(x) for _ in range(4)]
    for each in kept[0]:
        each.add_(10)
    assert x.tolist() == [1, 11]
    assert [each.tolist() for each in kept[3][:4]] == [[2, 2], [1, 1], [0, 0], [2, 2]]
    assert function(x)[3].tolist() == [2, 2]


def test_overlap_among_arguments_is_part_of_the_key():
    state = el.zeros(3)

    @el.jit
    def function(a, b):
        a += 1
        return b + state

    assert function(el.zeros(3), el.zeros(3)).tolist() == [0, 0, 0]
    x = el.zeros(4)
    assert function(x[:3], x[:3]).tolist() == [1, 1, 1]
    assert function(x[:3], x[1:]).tolist() == [2, 2, 0]
    assert function(state, el.zeros(3)).tolist() == [1, 1, 1]
    assert function(el.zeros(3), el.zeros(3)).tolist() == [1, 1, 1]


def test_swapping_two_tensors():
    @el.jit
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.detach().copy_(old)

    a, b = el.zeros(3), el.ones(3)
    swap(a, b)
    assert (a.tolist(), b.tolist()) == ([1] * 3, [0] * 3)


def test_containers_pass_through():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: el.Tensor
        name: str

    Pair = namedtuple("Pair", "left right")
    result = el.jit(lambda b, d: {"'); x": Pair([b.x + d["k"]], Batch(-b.x, b.name))})(Batch(ONE, "{0}\n"), {"k": 2.0})
    left, right = result["'); x"].left, result["'); x"].right
    assert (left[0].tolist(), right.x.tolist(), right.name) == ([3, 3], [-1, -1], "{0}\n")


def test_reading_a_traced_tensor_names_the_line():
    with pytest.raises(el.TraceError, match=r"test_jit.py, line \d+ reads .* `einloom.where`"):
        el.jit(lambda x: x if x.sum() > 0 else -x)(ONE)
    with pytest.raises(el.TraceError, match="reads the value"):
        el.jit(lambda: ONE[0].item())()


def test_rebinding_while_tracing_shows_the_in_place_spelling():
    total, state = el.zeros(2), {"total": el.zeros(2)}

    def rebinds_a_cell(x):
        nonlocal total
        total = total + x

    def rebinds_an_item(x, holder=None):
        (holder or state)["total"] = x + 1

    for function, args in ((rebinds_a_cell, ()), (rebinds_an_item, ()), (rebinds_an_item, ({"total": ONE},))):
        with pytest.raises(el.TraceError, match=r"was rebound .*copy_"):
            el.jit(function)(ONE, *args)


def test_augmented_assignment_to_a_reached_tensor_is_a_write():
    total = el.zeros(2)

    @el.jit
    def add(x):
        nonlocal total
        total += x

    add(ONE), add(ONE)
    assert total.tolist() == [2, 2]


def test_an_escaped_tensor_raises():
    escaped = []
    el.jit(lambda x: escaped.append(x * 2))(ONE)
    ONE + ONE
    for use in (lambda x: x + ONE, lambda x: x.numpy(), lambda x: x[0], el.jit(lambda x: x)):
        with pytest.raises(el.TraceError, match="has no value outside"):
            use(escaped[0])


def test_a_long_graph_compiles_without_recursion():
    def chain(x):
        for _ in range(1500):
            x = (x + 1).clone() * 1.0
        return x.sum()

    value, gradient = el.jit(el.value_and_grad(chain))(ONE)
    assert (value.item(), gradient.tolist()) == (3002, [1, 1])


Pair = namedtuple("Pair", "first second")


def test_calls_that_differ_in_any_way_have_different_versions():
    x = np.arange(6, dtype=np.float32)
    frozen, deep = x.copy(), ONE
    frozen.flags.writeable = False
    for _ in range(30):
        deep = [deep]
    values = [
        1,
        True,
        1.0,
        "1",
        None,
        1 << 70,
        el.int8,
        (1,),
        [1],
        ((1,),),
        ("a", 1),
        {"a": 1},
        Pair(1, 1),
        (1, 1),
        deep,
    ]
    values += [x, x[::2], x.reshape(2, 3), x.view(np.int32), frozen, el.nn.Parameter(el.tensor(x)), [deep]]
    calls = [((value,), {}) for value in values] + [((), {"a": 1}), ((), {"b": 1}), (("a", 1), {}), ((), {})]
    traces = []
    function = el.jit(lambda *args, **kwargs: traces.append(None))
    for args, kwargs in calls * 2:
        function(*args, **kwargs)
    assert len(traces) == len(calls)


def test_a_warm_call_keeps_no_reference_even_if_it_fails():
    x, y, number = np.ones(3, np.float32), el.nn.Parameter(el.ones(3)), 10**30
    function, bad = el.jit(lambda items, k: items[0] + items[1][0] * k), np.ones(3, np.complex64)

    def counts():
        for _ in range(20):
            assert function([x, (y, number, "text")], k=2.0).tolist() == [3, 3, 3]
            for args, kwargs in ((([x, (y, bad)],), {"k": 2.0}), (([x, (y,)],), {"k": bad})):
                with pytest.raises(TypeError, match="complex64"):
                    function(*args, **kwargs)
        gc.collect()
        return [sys.getrefcount(each) for each in (x, y, y._layout, number, bad, MISS)]

    assert counts() == counts()


def test_a_list_that_contains_itself_raises():
    items = []
    items.append(items)
    with pytest.raises(RecursionError):
        el.jit(len)(items)


def test_dict_keys_that_are_equal_but_of_different_types_select_versions():
    keys = el.jit(list)
    assert [type(keys({key: 0})[0]) for key in (1, True, 1.0)] == [int, bool, float]


@pytest.mark.parametrize("make", [bytearray, functools.partial(array.array, "i")])
def test_buffers_that_python_reads_are_guarded(make):
    factors = make([1])
    function = el.jit(lambda x: x * factors[0])
    function(ONE)
    factors[0] = 3
    assert function(ONE).tolist() == [3, 3]


def test_a_run_time_float_can_be_copied_and_divided_with_a_remainder():
    function = el.jit(
        lambda x, settings: x * sum(divmod(copy.deepcopy(settings)["k"], 2)) + divmod(9, settings["k"])[1]
    )
    assert [function(ONE, {"k": k})[0].item() for k in (5.0, 7.0)] == [7, 6]


def test_an_array_that_the_function_makes_is_never_shared_between_calls():
    function = el.jit(lambda: (np.zeros(2), el.asarray(np.zeros(2)), el.asarray(np.zeros(3))[1:]))
    for each in function():
        each[0] = 1
    assert [each.tolist() for each in function()] == [[0, 0]] * 3
    with pytest.raises(el.TraceError, match="array that it makes itself"):
        el.jit(lambda x: el.asarray(np.zeros(2, np.float32)).add_(x) * 1)(ONE)


def test_an_array_that_the_function_reaches_is_written_and_returned_as_it_is():
    total = np.zeros(2, np.float32)
    function = el.jit(lambda x: (el.asarray(total).add_(x), total))
    function(ONE)
    tensor, same = function(ONE)
    assert same is total and np.shares_memory(tensor, total) and total.tolist() == [2, 2]
