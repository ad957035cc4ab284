"""A program writes what it was told to write, when it may, and nothing else."""

import ctypes
import mmap
import re
from functools import partial

import numpy as np
import pytest

import einloom as el
from einloom.core import script

both_ways = pytest.mark.parametrize("wrap", [lambda function: function, el.jit], ids=["eager", "jit"])


def _keeps_the_old_values(x):
    old = x.clone()
    x[1:] = x[:-1].clone() ^ True
    return (old ^ x).cumsum(0)


@both_ways
@pytest.mark.parametrize(
    "write",
    [lambda x: x.logical_not_(), lambda x: x.copy_(x.flip(0)), lambda x: x[1:].mul_(x[:-1]), _keeps_the_old_values],
)
def test_a_write_leaves_the_memory_between_its_elements_alone(write, wrap, rng):
    records = np.zeros(50, [("flag", "?"), ("neighbour", "u1")])
    records["flag"], records["neighbour"] = rng.random(50) < 0.7, 200
    write(dense := el.tensor(records["flag"]))
    wrap(write)(el.asarray(records["flag"]))
    assert records.tolist() == [(flag, 200) for flag in dense.tolist()]


def test_a_write_that_reads_its_own_tensor_costs_only_what_it_touches():
    def update(x, i, j):
        x[i] = x[j]
        x[j] += 1
        x[:, 0] *= 2

    x = el.arange(64_000.0).reshape(1000, 64)
    assert el.explain(update, x, el.tensor(1), el.tensor(2)).memory < 1000
    update(wanted := x.numpy().copy(), 1, 2)
    el.jit(update)(x, el.tensor(1), el.tensor(2))
    np.testing.assert_array_equal(x, wanted)


@pytest.mark.parametrize("order", [1, -1])
def test_arguments_may_take_each_others_values(order):
    @el.jit
    def exchange(*pair):
        a, b = pair[::order]
        changed = b.clone()
        changed[0] = 5
        b.copy_(a)
        a.copy_(changed)

    a, b = el.zeros(3), el.ones(3)
    exchange(*(a, b)[::order])
    assert (a.tolist(), b.tolist()) == ([5, 1, 1], [0, 0, 0])


def test_a_changed_copy_of_an_argument_has_memory_of_its_own():
    @el.jit
    def function(x, table):
        changed = x.clone()
        changed[0] = 2
        x.fill_(7)
        return changed, table[changed]

    x = el.ones(3, dtype=el.int64)
    with pytest.raises(IndexError):
        function(x, el.zeros(2))
    assert x.tolist() == [1, 1, 1]
    assert (function(x, el.zeros(3))[0].tolist(), x.tolist()) == ([2, 1, 1], [7, 7, 7])


OUT = {
    "pointwise": lambda x, out: el.add(x, x.T, out=out),
    "product": lambda x, out: el.matmul(x, x, out=out),
    "einsum": lambda x, out: el.einsum("i k, j k -> i j", x, x, out=out),
    "reduction": lambda x, out: el.sum(x, 0, out=out[0]),
    "softmax": lambda x, out: el.softmax(x, 0, out=out),
    "running sum": lambda x, out: el.cumsum(x, 1, out=out),
    "sort": lambda x, out: el.sort(x, 0, out=(out, el.zeros(x.shape, dtype=el.int64))),
    "gather": lambda x, out: el.gather(x, 0, x.long(), out=out),
    "join": lambda x, out: el.cat([x[30:], x[:30]], out=out),
}


@both_ways
@pytest.mark.parametrize("name", OUT)
def test_out_may_overlap_an_input_in_any_way(name, wrap, rng):
    function = wrap(OUT[name])
    for where in (lambda memory: memory[:70], lambda memory: memory[3:], lambda memory: memory[:70].T[::-1]):
        memory = el.tensor(rng.integers(0, 70, (73, 70)), el.float32)
        wanted = memory.clone()
        function(memory[:70].clone(), where(wanted))
        function(memory[:70], where(memory))
        np.testing.assert_array_equal(memory, wanted)


def _writers(x):
    """A call of every in-place method of a dense tensor, and of each other way to write."""
    one, index, mask = el.ones(x.shape, dtype=x.dtype), el.zeros(x.shape, dtype=el.int64), el.ones(x.shape).bool()
    arguments = [(), (one,), (one, one), (1, 0, 1), (mask, one), (mask, 1), (index, one), (0, index, one)]
    arguments += [(0, index[0], one), (0, index[0], 1), (1,), (0, 1), (0, index, one, "sum")]
    for name in dir(el.Tensor):
        if name.endswith("_") and not re.match(
            "_|set_|.*resize|(un)?squeeze|t_|transpose|requires_grad", name
        ):  # those write no element
            yield name, [lambda x=x, name=name, given=given: getattr(x, name)(*given) for given in arguments]
    for key in (0, ..., index[0], mask):
        yield "setitem", [lambda x=x, key=key: x.__setitem__(key, 1)]
    yield "out", [lambda: el.neg(one, out=x)]
    yield "vmap", [lambda: el.vmap(lambda row: row.add_(1))(x)]
    yield "scan", [lambda: el.scan(lambda c, _: (c, x.add_(1)), 0.0, length=2)]


@both_ways
def test_read_only_memory_is_never_written(wrap):
    """The page is mapped without permission to write, so a write would crash."""
    page, refused = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ), {}
    for dtype in (np.float32, np.int32):
        for name, calls in _writers(el.asarray(np.frombuffer(page, dtype, 9).reshape(3, 3))):
            for call in calls * (not refused.get(name)):
                with pytest.raises((ValueError, TypeError, IndexError)) as raised:
                    wrap(call)()
                if refused.setdefault(name, False) or "read-only" in str(raised.value):
                    refused[name] = True
                    break
    assert len(refused) > 80 and [name for name in refused if not refused[name]] == []


BAD_INDEX = {
    "setitem": lambda x, index: x.__setitem__(index, 1.0),
    "index_add_": lambda x, index: x.index_add_(0, index, el.ones(index.shape)),
    "index_copy_": lambda x, index: x.index_copy_(0, index, el.ones(index.shape)),
    "index_fill_": lambda x, index: x.index_fill_(0, index, 1),
    "scatter_": lambda x, index: x.scatter_(0, index, 1.0),
    "scatter_add_": lambda x, index: x.scatter_add_(0, index, el.ones(index.shape)),
    "put_": lambda x, index: x.put_(index, el.ones(index.shape)),
    "gather": lambda x, index: el.gather(el.ones(x.shape), 0, index, out=x),
    "index_select": lambda x, index: el.index_select(el.ones(x.shape), 0, index, out=x),
    "take": lambda x, index: el.take(el.ones(x.shape), index, out=x),
}


@both_ways
@pytest.mark.parametrize("name", BAD_INDEX)
def test_a_bad_last_index_stops_every_write(name, wrap):
    x, index = el.zeros(50_000), el.arange(50_000)
    for bad in (50_000, -50_001, 2**63 - 1, -(2**63)):
        index[-1] = bad
        with pytest.raises(IndexError, match=f"{bad} .* 50000"):
            wrap(BAD_INDEX[name])(x, index)
    assert not x.numpy().any()


@pytest.mark.parametrize("read", [lambda x, i: x[i], lambda x, i: el.scan(lambda c, j: (c + x[j], None), 0.0, i)[0]])
def test_a_compiled_program_checks_before_earlier_writes_too(read):
    @el.jit
    def function(count, rows, index):
        count += 1
        rows[0] = 5
        return read(el.ones(3), index)

    count, rows = el.zeros(()), el.zeros(4, 4)
    with pytest.raises(IndexError):
        function(count, rows, el.tensor([0, 3]))
    assert not count.item() and not rows.numpy().any()


def test_names_and_labels_never_reach_generated_code(monkeypatch):
    text, sources = 'quokka"; }\n@evil = global i8 0 #', []
    monkeypatch.setattr(script, "exec", lambda source, scope: sources.append(source) or exec(source, scope), False)
    settings = {text: 2}

    def function(inputs, mode, **options):
        x = el.einsum("quokka_rows quokka_columns -> quokka_columns", el.label(inputs[text], text))
        return {text: x.rename("quokka") * settings[text] * options[text], mode: mode}

    arguments = {text: el.label(el.ones(3, 2), text)}, text + "!"
    assert el.jit(function)(*arguments, **{text: 0.5})[text].tolist() == [3, 3]
    sources += [kernel.llvm for kernel in el.explain(function, *arguments, **{text: 0.5}).kernels]
    assert len(sources) > 1 and not any("quokka" in source for source in sources)


def test_a_copy_taken_between_two_writes_keeps_its_values():
    @el.jit
    def function(x):
        x[0] = 1
        between = x.clone()
        x[1] = 2
        return between

    x = el.zeros(3)
    assert (function(x).tolist(), x.tolist()) == ([1, 0, 0], [1, 2, 0])


@pytest.mark.parametrize("kind", ["?", "f2"])
def test_a_field_that_a_scan_writes_leaves_its_neighbours_whole(kind):
    records = np.zeros(300, [("flag", kind), ("other", "u2")])
    records["other"] = wanted = np.arange(300) + 0x7C01  # as float16, these are signalling NaNs
    flags = el.asarray(records["flag"])

    def step(carry, place):
        flags[place] = 1
        return carry, None

    el.jit(lambda places: el.scan(step, 0.0, places))(el.tensor([3, 200]))
    assert np.flatnonzero(records["flag"]).tolist() == [3, 200]
    np.testing.assert_array_equal(records["other"], wanted)


def _two_views_of_one_memory(x):
    """The second view arrives after the first was written, and lies within its span."""
    first, second = x[::2], x[2:4]
    return lambda: (first.add_(1), second.sum())


def _repeated(write, times=1):
    return lambda: el.scan(lambda carry, _: (carry, write()), 0.0, length=times)


PARTIAL_WRITES = {  # each adds 1 to the even rows
    "a view in a scan": lambda x: _repeated(partial(x[::2].add_, 1)),
    "a view made in a scan": lambda x: _repeated(lambda: x[::2].add_(0.5), 2),
    "nested scans": lambda x: _repeated(_repeated(lambda: x[::2].add_(0.25), 2), 2),
    "a row at each step": lambda x: lambda: el.scan(lambda c, row: (c, x[row].add_(1)), 0.0, el.arange(0, 6, 2)),
    "part of a mapped row": lambda x: lambda: el.vmap(lambda column: column[::2].add_(1), 1)(x),
    "a scan under vmap": lambda x: lambda: el.vmap(lambda column: _repeated(lambda: column[::2].add_(1))(), 1)(x),
    "two views": _two_views_of_one_memory,
}


@both_ways
@pytest.mark.parametrize("name", PARTIAL_WRITES)
def test_a_write_under_a_transform_touches_only_its_own_elements(name, wrap):
    """The odd rows are pages without permission to write, so even a write of their own values would crash."""
    rows = np.frombuffer(mmap.mmap(-1, 6 * mmap.PAGESIZE), np.float32).reshape(6, -1)
    rows[...] = wanted = np.arange(rows.size).reshape(rows.shape)
    for row in rows[1::2]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(row.ctypes.data), mmap.PAGESIZE, mmap.PROT_READ) == 0
    wrap(PARTIAL_WRITES[name](el.asarray(rows)))()
    wanted[::2] += 1
    np.testing.assert_array_equal(rows, wanted)


def test_a_gradient_passes_through_part_of_an_argument_that_a_scan_writes():
    def total(weight, x):
        el.scan(lambda c, row: (c, x[row].mul_(weight)), 0.0, el.tensor([0, 2, 2]))
        return x.sum()

    x = el.tensor([1.0, 10.0, 100.0])
    assert el.grad(total)(el.tensor(3.0), x).item() == 1 + 2 * 3 * 100 and x.tolist() == [3, 10, 900]


def _ending_in(value, dtype=el.float32):
    values = el.ones(50_000, dtype=dtype)
    values[-1] = value
    return values


BAD_ARGUMENT = {
    "a shape": lambda x: x.add_(el.ones(2, 50_000)),
    "a dtype": lambda x: x.mul_(0.5),
    "the second `out`": lambda x: el.sort(el.arange(50_000), out=(x, el.zeros(3, dtype=el.int64))),
    "a divisor": lambda x: x.floor_divide_(_ending_in(0, el.int64) * 2),
    "too short a source": lambda x: x.masked_scatter_(x > 0, el.arange(49_999)),
}


@pytest.mark.parametrize("name", BAD_ARGUMENT)
def test_an_operator_checks_its_other_arguments_before_it_writes(name):
    x = el.full((50_000,), 7)
    with pytest.raises((ValueError, TypeError, IndexError, ZeroDivisionError)):
        BAD_ARGUMENT[name](x)
    assert np.all(x.numpy() == 7)
