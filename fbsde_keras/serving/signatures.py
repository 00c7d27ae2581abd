"""What a SavedModel holds: the endpoints with checks of their inputs, and a signature for each."""

from typing import Any

import tensorflow as tf

from fbsde_keras.runtime import Tensor
from fbsde_keras.serving.control import ControlEndpoints
from fbsde_keras.serving.endpoints import Endpoints
from fbsde_keras.serving.hedge import least_variance
from fbsde_keras.simulate.jumps import FAULTS


def module_of(endpoints: Endpoints) -> tuple[Any, dict[str, Any]]:
    """The object to save, and its signatures. None of it needs XLA."""
    equation, dtype = endpoints.equation, endpoints.equation.dtype
    d, horizon, loose = equation.d, equation.horizon, tf.TensorSpec(None, tf.float32)
    mark_shape = [equation.l, k] if (k := equation.problem.sizes.k) else [equation.l]

    if isinstance(endpoints, ControlEndpoints):
        endpoints.prepare()

    def require(value: Tensor, holds: Tensor, message: str, *got: Tensor) -> Tensor:
        with tf.control_dependencies([tf.Assert(holds, [message, *got], 8)]):
            return tf.identity(value)

    def states(t: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        shape, t = tf.shape(x), tf.reshape(t, [-1, 1])
        fits = (tf.size(shape) == 2) & (tf.concat([[0], shape], 0)[-1] == d)
        x = tf.reshape(require(x, fits, f"x must have the shape [B, {d}]; got", shape), [-1, d])
        x = require(x, tf.reduce_all(tf.math.is_finite(x)), "x must be finite")
        count = tf.shape(x)[0]
        t = require(
            t, (tf.size(t) == 1) | (tf.size(t) == count), "t must be one time, or one per row of x"
        )
        inside = tf.reduce_all((t >= 0) & (t <= horizon * (1 + 1e-6)))
        t = require(
            t,
            inside,
            f"t must be in [0, {horizon:g}]; got from",
            tf.reduce_min(t),
            "to",
            tf.reduce_max(t),
        )
        return tf.cast(tf.broadcast_to(t, [count, 1]), dtype), tf.cast(x, dtype)

    def all_fields(t: Tensor, x: Tensor) -> dict[str, Tensor]:
        found = endpoints.fields(t, x) | (
            endpoints.value(t, x) if isinstance(endpoints, ControlEndpoints) else {}
        )
        found |= endpoints.inside(t, x)
        return found | (endpoints.exercise(t, x) if endpoints.has_exercise else {})

    def policy(t: Tensor, x: Tensor) -> dict[str, Tensor]:
        return endpoints.any_size(all_fields, *states(t, x))

    def gradient(t: Tensor, x: Tensor) -> Tensor:
        return endpoints.any_size(endpoints.anchored_gradient, *states(t, x))["gradient"]

    def r_at(t: Tensor, x: Tensor, w: Tensor) -> Tensor:
        t, x = states(t, x)
        if k:
            last = tf.concat([[0], tf.shape(w)], 0)[-1]
            w = require(w, last == k, f"w must have {k} components on its last axis; got", last)
        if equation.l == 1:
            w = tf.reshape(w, [-1, *mark_shape])
        marks = tf.reshape(tf.broadcast_to(w, [tf.shape(x)[0], *mark_shape]), [-1, *mark_shape])
        return endpoints.any_size(endpoints.r_at, t, x, tf.cast(marks, dtype))["r"]

    def hedge_in(t: Tensor, x: Tensor, traded: Tensor) -> Tensor:
        traded = tf.reshape(traded, [-1, 1])
        known = tf.reduce_all((traded >= 0) & (traded < d))
        traded = require(traded, known, f"traded must list components from 0 to {d - 1}")
        mask = tf.cast(tf.reduce_any(traded == tf.range(d), 0), dtype)

        def holdings(t: Tensor, x: Tensor) -> dict[str, Tensor]:
            return {"hedge": least_variance(equation, endpoints.point(t, x), mask)}

        return endpoints.any_size(holdings, *states(t, x))["hedge"]

    def simulate(paths: Tensor, seed: Tensor) -> dict[str, Tensor]:
        numbers = tf.range(paths, dtype=tf.int64)
        chunk = max(2, endpoints.chunk // 4)
        found = endpoints.any_size(
            lambda part: endpoints.simulate(part, seed), numbers, chunk=chunk
        )
        fault = tf.reduce_max(found.pop("fault"))
        for code, message in FAULTS.items():
            found["x"] = require(found["x"], fault != code, message)
        return {"t": tf.constant(endpoints.grid.nodes, dtype), **found}

    def endpoint(function: Any, *specs: Any) -> Any:
        return tf.function(function, specs, autograph=False)

    module, count = tf.Module(), tf.TensorSpec([], tf.int64)
    module.weights = [weight.value for weight in endpoints.policy.weights]
    module.y0 = endpoint(endpoints.y0)
    module.policy = endpoint(policy, loose, loose)
    module.gradient = endpoint(gradient, loose, loose)
    module.simulate = endpoint(simulate, count, count)
    module.hedge_in = endpoint(hedge_in, loose, loose, tf.TensorSpec(None, tf.int32))
    module.hedge = endpoint(lambda t, x: module.hedge_in(t, x, tf.range(d)), loose, loose)
    state = {"t": tf.TensorSpec([None], tf.float32), "x": tf.TensorSpec([None, d], tf.float32)}
    inputs = {"y0": {}, "policy": state, "gradient": state, "hedge": state}
    inputs["hedge_in"] = state | {"traded": tf.TensorSpec([None], tf.int32)}
    inputs["simulate"] = {"paths": count, "seed": count}
    if endpoints.has_exercise:
        module.exercise = endpoint(lambda t, x: module.policy(t, x)["exercise"], loose, loose)
        inputs["exercise"] = state
    if equation.l:
        module.r_at = endpoint(r_at, loose, loose, loose)
        inputs["r_at"] = state | {"w": tf.TensorSpec([None, *mark_shape], tf.float32)}

    def signature(name: str) -> Any:
        def named(*given: Tensor) -> dict[str, Tensor]:
            found = getattr(module, name)(*given)
            return found if isinstance(found, dict) else {name: found}

        specs = (tf.TensorSpec.from_spec(spec, key) for key, spec in inputs[name].items())
        return endpoint(named, *specs)

    signatures = {name: signature(name) for name in inputs}
    return module, signatures | {"serving_default": signatures["policy"]}
