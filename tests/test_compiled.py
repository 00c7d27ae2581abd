import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import fbsde_keras as fk
from fbsde_keras import runtime
from fbsde_keras.compiled import PROGRAMS_KEPT, Compiled
from fbsde_keras.data import Data

ONE = np.ones(2, "float32")


def accumulator(factor, start=0.0):
    total = tf.Variable(start * ONE)
    return Compiled(lambda x: total.assign_add(factor * x) + 0), total


@pytest.mark.parametrize("gpu", [False, True])
def test_equal_graphs_share_a_program_but_not_their_variables_even_across_threads(gpu, monkeypatch):
    monkeypatch.setattr(runtime, "on_gpu", lambda: gpu)
    pairs = [accumulator(2.0, start) for start in range(4)]
    for function, _ in pairs:
        function.trace(ONE)
    assert len({function.program for function, _ in pairs}) == 1
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda pair: [pair[0](ONE) for _ in range(50)], pairs))
    assert [total.numpy()[0] for _, total in pairs] == [100, 101, 102, 103]


def test_the_way_that_a_gpu_takes_copies_no_weight_to_the_host(monkeypatch):
    monkeypatch.setattr(runtime, "on_gpu", lambda: True)
    weight, factor = keras.Variable(ONE), Data(3, "float32")
    reading = Compiled(lambda x: x * weight.value * factor.tensor, [factor], [weight])
    updating, total = accumulator(5.0)
    reading.trace(ONE), updating.trace(ONE)
    fetched, tensor = [], type(tf.constant(ONE))
    monkeypatch.setattr(
        tensor, "numpy", lambda self, real=tensor.numpy: fetched.append(1) or real(self)
    )
    assert (reading(ONE)[0], updating(ONE)[0]) == (3, 5)
    assert len(fetched) == 2  # The two outputs.
    assert total.numpy()[0] == 5


def test_an_old_program_is_freed_unless_it_is_still_in_use():
    (kept, _), (dropped, _) = accumulator(-1.0), accumulator(-2.0)
    kept(ONE), dropped(ONE)
    program = weakref.ref(dropped.program)
    del dropped
    for factor in range(3, 3 + PROGRAMS_KEPT):
        assert accumulator(float(factor))[0](ONE)[0] == factor
    gc.collect()
    assert program() is None
    assert kept(ONE)[0] == -2


def test_captured_tensors_and_variables_are_read_at_each_call():
    weight, constant = tf.Variable(ONE), tf.range(500.0)
    function = Compiled(lambda x: {"sum": tf.reduce_sum(x * weight) + constant[-1]})
    assert function(ONE) == {"sum": 501}
    weight.assign(3 * ONE)
    assert function(ONE) == {"sum": 505}


def test_coefficients_may_hold_keras_layers_and_loaded_models(tmp_path):
    """g = 3x + 1 and b = 0.5, so Y0 = 2.5 and Z = 3."""
    layer = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(3))
    layer.build([None, 1])
    saved = tf.Module()
    saved.drift = tf.Variable(0.5)
    saved.at = tf.function(lambda x: saved.drift + 0 * x, [tf.TensorSpec([None, 1])])
    tf.saved_model.save(saved, str(tmp_path))
    loaded, shift = tf.saved_model.load(str(tmp_path)), tf.Variable(1.0, trainable=False)
    problem = fk.FBSDE(0, 1, lambda s: loaded.at(s.x), 1, terminal=lambda x: layer(x) + shift)
    solution = fk.solve(problem, 1e-2, progress=False)
    assert solution.converged and abs(solution.y0 - 2.5) < 2 * solution.y0_error
    np.testing.assert_allclose(solution.z(0.5, [0.2]), 3, rtol=0.05)
    assert layer.kernel.numpy() == 3 and loaded.drift.numpy() == 0.5
