"""Arrays as users pass them to the IPU front ends."""

import numpy as np
import pytest

import popart
import popxl
from popxl import ops

GRID = np.arange(6, dtype=np.float32).reshape(2, 3)
FORMS = {
    "strided": np.repeat(GRID, 2, axis=1)[:, ::2],
    "fortran": np.asfortranarray(GRID),
    "big-endian": GRID.astype(">f4"),
    "read-only": np.frombuffer(GRID.tobytes(), np.float32).reshape(2, 3),
    "unaligned": np.frombuffer(b"\0" + GRID.tobytes(), np.float32, offset=1).reshape(2, 3),
}
# `PyStepIO` shares its arrays with the caller, so it takes only those that it can read in place.
REFUSED = {"strided": "not c-contiguous", "fortran": "not c-contiguous", "big-endian": "has >f4"}


@pytest.mark.parametrize("form", FORMS)
def test_popart_takes_weights_in_any_form_and_refuses_inputs_that_it_cannot_share(form):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2, 3])
    weight = builder.addInitializedInputTensor(FORMS[form])
    y = builder.aiOnnx.add([builder.aiOnnx.add([x, weight]), builder.aiOnnx.constant(FORMS[form])])
    device = popart.DeviceManager().createCpuDevice()
    session = popart.InferenceSession(builder.getModelProto(), popart.DataFlow(1, [y]), device)
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    if form in REFUSED:
        with pytest.raises(popart.popart_exception, match=REFUSED[form]):
            session.run(popart.PyStepIO({x: FORMS[form]}, anchors))
    session.run(popart.PyStepIO({x: GRID if form in REFUSED else FORMS[form]}, anchors))
    np.testing.assert_array_equal(anchors[y], 3 * GRID)


@pytest.mark.parametrize("form", FORMS)
def test_popxl_takes_every_form(form):
    ir = popxl.Ir()
    with ir.main_graph:
        x, y = popxl.h2d_stream((2, 3), popxl.float32), popxl.d2h_stream((2, 3), popxl.float32)
        given, written = popxl.variable(FORMS[form]), popxl.variable(0 * GRID)
        ops.host_store(y, ops.host_load(x) + given + written + popxl.constant(FORMS[form]))
    with popxl.Session(ir, "ipu_model") as session:
        session.write_variable_data(written, FORMS[form])
        np.testing.assert_array_equal(session.run({x: FORMS[form]})[y], 4 * GRID)
