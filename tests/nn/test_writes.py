"""Every write to a weight shows in the next call, and a model that nobody touches is not read again."""

import copy
import ctypes
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from helpers import as_array, assert_same, images, small_vit
from paddle import nn
from paddle.static import InputSpec

import paddle_fused_vit as pfv
from paddle_fused_vit.nn import graphs

SPEC = [InputSpec([None, 3, 32, 32], "float32")]
SHAPE, PLACE, STEP = [48, 192], (7, 13), 30.0  # of an FFN matrix; the one value that changes
BUMP = np.zeros(SHAPE, np.float32)
BUMP[PLACE] = STEP
ORIGINAL = small_vit().blocks[1].mlp.fc1.weight.numpy()


def target(model):
    """Found by a value that no test changes, since a loaded model has other names."""
    (weight,) = (w for w in model.state_dict().values() if list(w.shape) == SHAPE and w.numpy()[0, 0] == ORIGINAL[0, 0])
    return weight


def nudged(weight):
    return paddle.to_tensor(weight.numpy() + BUMP)


def as_floats(address):
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), SHAPE)


def poke(address):
    as_floats(address)[PLACE] += STEP


def masked_step(weight):
    weight.grad = paddle.to_tensor(-BUMP)
    paddle.optimizer.SGD(1.0, [weight]).step()


def load_state(model):
    weight = target(model)
    model.set_state_dict(
        {key: nudged(value) if value is weight else value for key, value in model.state_dict().items()}
    )


WRITES = {
    "set_value": lambda w: w.set_value(nudged(w)),
    "copy_": lambda w: w.copy_(nudged(w), True),
    "add_": lambda w: w.add_(paddle.to_tensor(BUMP)),
    "setitem": lambda w: w.__setitem__(PLACE, w[PLACE] + STEP),
    "assign an array": lambda w: paddle.assign(nudged(w).numpy(), w),
    "data.copy_": lambda w: w.data.copy_(nudged(w), True),
    "data =": lambda w: setattr(w, "data", nudged(w)),
    "a slice's copy_": lambda w: w[7:9].copy_(nudged(w)[7:9], True),
    "initializer.Assign": lambda w: nn.initializer.Assign(nudged(w).numpy())(w),
    "out=": lambda w: paddle.multiply(nudged(w), paddle.ones(SHAPE), out=w),
    "get_tensor": lambda w: w.get_tensor().set(nudged(w).numpy(), paddle.CPUPlace()),
    "an optimiser": masked_step,
    "a raw address": lambda w: poke(w.data_ptr()),
}

# What someone can keep from before a call, and how they write through it afterwards.
HOLDS = {
    "the parameter": (lambda w: w, lambda held: poke(held.data_ptr())),
    "a weak reference": (weakref.ref, lambda held: poke(held().data_ptr())),
    "its set_value": (lambda w: w.set_value, lambda held: held(ORIGINAL + BUMP)),
    "detach": (lambda w: w.detach(), lambda held: poke(held.data_ptr())),
    "a slice": (lambda w: w[0:9], lambda held: poke(held.data_ptr())),
    "get_tensor": (lambda w: w.get_tensor(), lambda held: held.set(np.array(held) + BUMP, paddle.CPUPlace())),
    "dlpack": (lambda w: np.from_dlpack(w.detach()), lambda held: poke(held.ctypes.data)),
}


def saved_as(model, folder):
    paddle.jit.save(model, str(folder / "model"), SPEC)
    return model


def saved(model, folder):
    saved_as(model, folder)
    return paddle.jit.load(str(folder / "model"))


def in_a_parent(model, _):
    return paddle.jit.to_static(nn.Sequential(model), full_graph=True)


MODES = {
    "eager": ("fp32", lambda model, _: model),
    "copied": ("fp32", lambda model, _: copy.deepcopy(model)),
    "pickled": ("fp32", lambda model, _: pickle.loads(pickle.dumps(model))),
    "bytecode": ("fp32", lambda model, _: paddle.jit.to_static(model, full_graph=False)),
    "bytecode int8": ("int8", lambda model, _: paddle.jit.to_static(model, full_graph=False)),
    "traced": ("fp32", in_a_parent),
    "traced int8": ("int8", in_a_parent),
    "loaded": ("fp32", saved),
}


@pytest.fixture(scope="module")
def originals():
    return {precision: pfv.fuse(small_vit(), precision) for precision in ("fp32", "int8")}


@pytest.fixture(scope="module")
def answers(originals):
    """By precision: before the write, and after it."""
    stock = small_vit()
    WRITES["set_value"](target(stock))
    pairs = {key: [as_array(m(images())) for m in (model, pfv.fuse(stock, key))] for key, model in originals.items()}
    assert_same(pairs["fp32"][1], stock(images()))
    assert all(np.abs(after - before).max() > 0.05 for before, after in pairs.values())
    return pairs


class Case:
    def __init__(self, model, before, after):
        self.model, self.before, self.after = model, before, after

    def gives(self, expected):
        for _ in range(2):
            assert_same(self.model(images()), expected, 0, 1e-6)


@pytest.fixture(params=MODES)
def case(request, originals, answers, tmp_path):
    precision, prepare = MODES[request.param]
    with paddle.no_grad():
        yield Case(prepare(copy.deepcopy(originals[precision]), tmp_path), *answers[precision])


@pytest.mark.parametrize("write", WRITES)
def test_a_write_shows_in_the_next_call(case, write):
    case.gives(case.before)
    WRITES[write](target(case.model))
    case.gives(case.after)


@pytest.mark.parametrize("hold", HOLDS)
def test_a_write_through_what_was_kept(case, hold):
    keep, write = HOLDS[hold]
    held = keep(target(case.model))
    case.gives(case.before)
    write(held)
    del held
    case.gives(case.after)


def test_a_sparse_state_dict(case):
    case.gives(case.before)
    load_state(case.model)
    case.gives(case.after)


def test_memory_that_numpy_lent(case):
    array = target(case.model).numpy()
    target(case.model).data = paddle.from_dlpack(array)
    case.gives(case.before)
    array += BUMP
    case.gives(case.after)


def test_an_untouched_model_is_not_read_again(case):
    """Seen by the one write that nothing can notice, through an address that was kept."""
    for _ in range(2):
        address = target(case.model).data_ptr()
        case.gives(case.before)
        poke(address)
        case.gives(case.before)
        as_floats(address)[PLACE] -= STEP


def test_a_predictor_reads_its_weights_again_once_it_has_handed_one_out(originals, answers, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "_predictors_hide_weights", True)
    name = target(saved_as(copy.deepcopy(originals["fp32"]), tmp_path)).name
    config = paddle.inference.Config(str(tmp_path / "model.json"), str(tmp_path / "model.pdiparams"))
    predictor, (before, after) = paddle.inference.create_predictor(config), answers["fp32"]
    predictor.get_input_handle(*predictor.get_input_names())
    for get_handle, values, expected in (
        (predictor.get_input_handle.__wrapped__, ORIGINAL, before),
        (predictor.get_input_handle.__wrapped__, ORIGINAL + BUMP, before),  # behind our back: nothing is read
        (predictor.get_input_handle, ORIGINAL + BUMP, after),
    ):
        get_handle(name).copy_from_cpu(values)
        assert_same(predictor.run([images()])[0], expected, 0, 1e-6)


def test_an_executors_scope_is_read_on_every_call(originals, answers, tmp_path):
    name = target(saved_as(copy.deepcopy(originals["fp32"]), tmp_path)).name
    x, scope = images().numpy(), paddle.static.Scope()
    with paddle.base.framework._dygraph_guard(None), paddle.static.scope_guard(scope):
        executor = paddle.static.Executor()
        program, (feed,), fetches = paddle.static.load_inference_model(str(tmp_path / "model"), executor)
        for expected in answers["fp32"]:
            assert_same(executor.run(program, {feed: x}, fetches)[0], expected, 0, 1e-6)
            HOLDS["get_tensor"][1](scope.find_var(name).get_tensor())


def test_repack_after_a_write_through_a_kept_address(originals, answers):
    model = copy.deepcopy(originals["fp32"])
    address = target(model).data_ptr()
    model(images())
    poke(address)
    model.repack()
    assert_same(model(images()), answers["fp32"][1], 0, 1e-6)


def test_a_half_used_iterator_of_parameters(originals, answers):
    model = copy.deepcopy(originals["fp32"])
    waiting = iter(model.blocks[1].mlp.fc1._parameters.values())
    model(images())
    poke(next(waiting).data_ptr())
    assert_same(model(images()), answers["fp32"][1], 0, 1e-6)


def test_a_graph_that_writes_to_a_weight(originals, answers):
    model = copy.deepcopy(originals["fp32"])

    def nudge():
        weight = model.blocks[1].mlp.fc1.weight
        return paddle.assign(weight + paddle.to_tensor(BUMP), weight).sum()

    nudge = paddle.jit.to_static(nudge, full_graph=True)
    nudge.concrete_program_specify_input_spec([])
    gc.collect()
    with paddle.no_grad():
        assert_same(model(images()), answers["fp32"][0], 0, 1e-6)
        nudge()
        assert_same(model(images()), answers["fp32"][1], 0, 1e-6)


@pytest.mark.parametrize("mode", ["eager", "bytecode", "traced", "traced int8"])
def test_a_new_parameter(originals, answers, mode):
    precision, prepare = MODES[mode]
    fused = copy.deepcopy(originals[precision])
    model = prepare(fused, None)
    model(images())
    values = nn.initializer.Assign(nudged(target(fused)))
    fused.blocks[1].mlp.fc1.weight = paddle.create_parameter(SHAPE, "float32", default_initializer=values)
    if mode == "traced":
        with pytest.raises(RuntimeError, match="replaced after this graph was traced"):
            model(images())
    else:
        assert_same(model(images()), answers[precision][1], 0, 1e-6)


@pytest.mark.parametrize("remove", [delattr, lambda model, name: setattr(model, name, None)])
def test_a_parameter_that_is_removed_and_then_set(originals, remove):
    model = paddle.jit.to_static(copy.deepcopy(originals["fp32"]), full_graph=True)
    model(images())
    remove(model, "cls_token")
    model.cls_token = paddle.create_parameter([1, 1, 48], "float32")
    with pytest.raises(RuntimeError, match="replaced after this graph was traced"):
        model(images())


def test_a_traced_int8_model_follows_an_average_of_all_its_weights_into_its_file(tmp_path):
    model = paddle.jit.to_static(pfv.fuse(small_vit(), "int8"), SPEC, full_graph=True)
    model(images())
    for seed, run in ((1, lambda: model), (2, lambda: saved(model, tmp_path))):
        for ours, theirs in zip(model.parameters(), pfv.fuse(small_vit(seed)).parameters(), strict=True):
            paddle.assign(theirs.numpy(), ours)
        assert_same(run()(images()), pfv.fuse(small_vit(seed), "int8")(images()), 0, 1e-6)


@pytest.mark.parametrize("mode", ["eager", "bytecode"])
def test_a_write_after_drop_float_weights_raises(originals, answers, mode):
    precision, prepare = MODES[mode]
    fused = copy.deepcopy(originals[precision])
    model, weight = prepare(fused, None), target(fused)
    model(images())
    fused.drop_float_weights()
    assert_same(model(images()), answers[precision][0], 0, 1e-6)
    paddle.assign(BUMP, weight)
    with pytest.raises(RuntimeError, match="can only be called"):
        model(images())


def test_single_ops_see_a_raw_write():
    mlp, x = small_vit().blocks[1].mlp, images()[0].reshape([-1, 48])
    for _ in range(2):
        assert_same(pfv.ops.ffn(x, mlp.fc1.weight, mlp.fc1.bias, mlp.fc2.weight, mlp.fc2.bias), mlp(x))
        poke(mlp.fc1.weight.data_ptr())


def test_writes_while_other_threads_call_the_model(originals, answers):
    model, x, stop = copy.deepcopy(originals["fp32"]), images(), []
    values = [target(model).numpy(), nudged(target(model)).numpy()]

    def call():
        while not stop:
            model(x)

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(call) for _ in range(2)]
        try:
            for step in range(200):
                target(model).set_value(values[step % 2])
                assert_same(model(x), answers["fp32"][step % 2], 0, 1e-6)
        finally:
            stop.append(True)
    for caller in callers:
        caller.result()
