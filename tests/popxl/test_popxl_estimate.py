"""How code loading, placement and the arguments of ops move the IPU estimate."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.estimates import assert_trades_time_for_memory, estimate
from tests.popxl.programs import build, graph_of, with_gradients

SQUARE = np.zeros((1024, 1024), np.float16)


def estimated(function, device="ipu2", array=SQUARE):
    return estimate(popxl.Session, build(function, array)[0], device)


def test_loading_code_on_demand_trades_time_for_memory():
    def narrowing(x, first):
        for size in range(first, first + 8):
            x = x[:, :size] @ x[:size]
        return x

    def program(loads):
        def calls(x):
            for first in range(200, 232, 8):
                graph = graph_of(narrowing, x, first)
                if loads:
                    ops.remote_code_load(graph, "executable")
                (x,) = ops.call(graph, x)
            return x

        return estimated(calls, array=SQUARE[:256, :256])

    resident, on_demand = program(loads=False), program(loads=True)
    assert_trades_time_for_memory(resident, on_demand)
    assert on_demand.always_live < resident.always_live / 2


def test_a_lower_proportion_trades_time_for_memory():
    def square(proportion):
        return estimated(lambda x: ops.matmul(x, x, available_memory_proportion=proportion))

    def convolve(proportions):
        def function(x):
            image, filters = x.reshape((4, 64, 64, 64)), x[:64, :576].reshape((64, 64, 3, 3))
            return ops.conv(image, filters, available_memory_proportions=proportions)

        return estimated(function)

    assert_trades_time_for_memory(square(None), square(0.02))
    assert_trades_time_for_memory(convolve(None), convolve([0.005]))


def test_ops_and_variables_are_on_the_ipus_that_they_were_made_on():
    def function(x):
        with popxl.ipu(1):
            return x.copy_to_ipu(1) @ popxl.variable(SQUARE)

    found = estimated(function)
    assert [dict(ipu["at_peak"])["weights"] for ipu in found.ipus] == [0, SQUARE.nbytes]
    assert found.figures["cycles"]["links"] > 0


def test_only_the_c600_multiplies_8_bit_floats_faster():
    def function(x):
        scale = popxl.constant(0, popxl.int32)
        x = ops.pow2scale_cast_to_fp8(x, scale, popxl.float8_143)
        return ops.matmul_pow2scaled(x, x, scale)

    def product(device):
        layers = estimated(function, device).figures["layers"]
        return next(layer["cycles"]["compute"] for layer in layers if layer["split"])

    assert product("ipu21") == pytest.approx(product("ipu2") / 2, rel=0.3)


def test_gradient_graphs_count_as_the_backward_pass():
    ir, inputs, _ = build(lambda x: with_gradients(lambda x: x @ x, [x], [x]), SQUARE[:64, :64])
    ir._pb_ir.getSessionOptions().engineOptions["debug.instrument"] = "true"
    with popxl.Session(ir) as session:
        session.run(inputs)
        assert ", backward " in session._pb_session.getSummaryReport()
