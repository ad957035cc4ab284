import pytest
import torch

import einloom as el
from conformance.bridge import compare, flat, to_einloom

LENGTHS = [2, 5, 1, 5]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def both(name, *args, **kwargs):
    theirs, ours = getattr(torch.nn, name)(*args, **kwargs), getattr(el.nn, name)(*args, **kwargs)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def check(ours, theirs, run, *inputs):
    wanted = flat(run(torch, theirs, *inputs))
    sum(each.square().sum() for each in wanted).backward()

    def loss(model):
        found = flat(run(el, model, *to_einloom(inputs)))
        return sum(each.square().sum() for each in found), found

    compare(el.jit(el.grad(loss, has_aux=True))(ours), [[each.grad for each in theirs.parameters()], wanted])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RNN", {"nonlinearity": "relu", "bias": False}),
        ("RNN", {"num_layers": 2, "batch_first": True}),
        ("LSTM", {"num_layers": 2, "bidirectional": True}),
        ("LSTM", {"num_layers": 2, "proj_size": 2, "bias": False}),
        ("GRU", {"bidirectional": True, "batch_first": True}),
    ],
)
@pytest.mark.parametrize("form", ["batched", "single", "packed"])
def test_layers_match_pytorch(name, options, form):
    ours, theirs = both(name, 3, 6, **options)
    x = torch.randn(5, 4, 3).transpose(0, int(theirs.batch_first))[(slice(None), 0) if form == "single" else ...]
    state = torch.utils._pytree.tree_map(torch.Tensor.detach, theirs(x)[1])

    def run(lib, model, x, state):
        if form != "packed":
            return model(x, state)
        output, state = model(lib.nn.utils.rnn.pack_padded_sequence(x, LENGTHS, model.batch_first, False), state)
        return lib.nn.utils.rnn.pad_packed_sequence(output, model.batch_first, total_length=6)[0], state

    check(ours, theirs, run, x, state)


@pytest.mark.parametrize("name", ["RNNCell", "LSTMCell", "GRUCell"])
def test_cells_match_pytorch(name):
    check(*both(name, 3, 6), lambda lib, model, x: model(x * 2, model(x)), torch.randn(4, 3))


def test_packed_integers_never_pass_through_a_float():
    rnn = el.nn.utils.rnn
    packed = rnn.pack_sequence([el.tensor([3]), el.tensor([2**60 + 1, 1])], enforce_sorted=False).to("cpu")
    assert rnn.pad_packed_sequence(packed, True, -1.0)[0].tolist() == [[3, -1], [2**60 + 1, 1]]


def test_packing():
    x, lengths = torch.randn(4, 5, 2), torch.tensor([5, 3, 3, 1])
    compare(
        el.aten._pack_padded_sequence(*to_einloom((x, lengths, True))), torch._pack_padded_sequence(x, lengths, True)
    )
    rows = [x[n, :length] for n, length in enumerate(LENGTHS)]
    ours, theirs = (
        rnn.pad_packed_sequence(rnn.pack_sequence(rows, False), padding_value=9.0)
        for rnn in (el.nn.utils.rnn, torch.nn.utils.rnn)
    )
    compare(ours, theirs)
    for bad, message in (
        ([1, 2, 3, 4], "sorted longest first"),
        ([6, 1, 1, 1], "from 1 to 5"),
        ([1, 1, 1, 0], "from 1 to 5"),
    ):
        with pytest.raises(ValueError, match=message):
            el.nn.utils.rnn.pack_padded_sequence(x, bad, batch_first=True)


def pulled(outputs, inputs):
    """Cotangents, and PyTorch's gradients for them."""
    cotangents = [torch.randn_like(each) for each in outputs]
    return to_einloom(cotangents), torch.autograd.grad(outputs, inputs, cotangents)


def test_fused_cells():
    eye = torch.eye(24)
    given, state, bias = (torch.randn(shape, requires_grad=True) for shape in ((4, 24), (4, 6), (24,)))
    wanted = torch.lstm_cell(given, (state * 0, state), eye, torch.zeros(24, 6), bias, bias.detach())
    *found, workspace = el.aten._thnn_fused_lstm_cell(*to_einloom((given, given * 0, state, bias, bias)))
    cotangents, gradients = pulled(wanted, (given, state, bias))
    backward = el.aten._thnn_fused_lstm_cell_backward_impl(*cotangents, to_einloom(state), found[1], workspace, True)
    compare([found, backward], [wanted, gradients])

    given, weight, biases = given[:, :18], torch.randn(18, 6), torch.randn(2, 18, requires_grad=True)
    wanted = torch.gru_cell(given, state, eye[:18, :18], weight, *biases)
    found, workspace = el.aten._thnn_fused_gru_cell(*to_einloom((given, state @ weight.T, state, *biases)))
    cotangents, gradients = pulled([wanted], (given, state, biases))
    by_given, by_hidden, by_state, *by_biases = el.aten._thnn_fused_gru_cell_backward(*cotangents, workspace, True)
    compare([found, by_given, by_state + by_hidden @ weight, el.stack(by_biases)], [wanted, gradients])


@pytest.mark.parametrize("batch_sizes", [[], [4, 3, 3, 1]])
@pytest.mark.parametrize("mode", range(4))
def test_miopen_rnn(mode, batch_sizes):
    layer = [torch.nn.RNN, torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU][mode](3, 6, 2, bidirectional=True)
    weights, x = list(layer.parameters()), torch.randn((11, 3) if batch_sizes else (5, 4, 3), requires_grad=True)
    hx, cx = torch.randn(2, 4, 4, 6, requires_grad=True)
    reference, state = [torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru][mode], [hx, cx] if mode == 2 else hx
    settings = state, weights, True, 2, 0.0, True, True
    wanted = reference(x, torch.tensor(batch_sizes), *settings) if batch_sizes else reference(x, *settings, False)
    cotangents, gradients = pulled(wanted, [x, *flat(state), *weights])

    x, weights, hx, cx = to_einloom((x, weights, hx, cx if mode == 2 else None))
    settings = mode, 6, 2, False, 0.0, True, True, batch_sizes, None
    *found, reserve, buffer = el.aten.miopen_rnn(x, weights, 4, hx, cx, *settings)
    backward = el.aten.miopen_rnn_backward(
        x, weights, 4, buffer, hx, cx, found[0], *[*cotangents, None][:3], *settings, reserve, [True] * 4
    )
    compare([found[: len(wanted)], [each for each in flat(backward) if each is not None]], [wanted, gradients])


def test_lstm_mps_repeats_its_dropout_in_the_backward_pass():
    layer, x = torch.nn.LSTM(3, 6, 2, batch_first=True), torch.randn(4, 5, 3)
    inputs = to_einloom((x, [torch.zeros(2, 4, 6)] * 2, list(layer.parameters())))
    compare(el.aten._lstm_mps(*inputs, True, 2, 0.5, False, False, True)[:3], layer(x))

    def loss(*inputs):
        output, _, _, *saved = el.aten._lstm_mps(*inputs, True, 2, 0.5, True, False, True)
        return output.sum(), (output, saved)

    wanted, (output, saved) = el.grad(loss, (0, 1, 2), has_aux=True)(*inputs)
    found = el.aten.lstm_mps_backward(
        el.ones_like(output), None, None, *saved[:2], inputs[0], saved[2], *inputs[1:], True, 2, 0.5, True, False, True
    )
    compare(found, [torch.from_dlpack(each) for each in flat(wanted)])
    assert not (loss(*inputs)[1][0] == output).all()
