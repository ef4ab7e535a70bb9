"""How long an IPU estimate takes, for BERT-base in training as a pipeline over 4 IPUs."""

import argparse
import time
from statistics import median
from typing import Any

import numpy as np

import popart
from benchmarks.report import print_setup, print_table

LAYERS, WIDTH, HEADS, VOCABULARY, LENGTH = 12, 768, 12, 30522, 128
IPUS, MICRO_BATCHES = 4, 64
GOAL_SECONDS = 5


class Bert:
    """BERT-base with its masked language head, in float16. Only the shapes of weights matter.

    The embeddings are on the first IPU and the head on the last, so those have fewer layers.
    """

    IPU_OF_LAYER = (0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3)

    def __init__(self, sequences: int) -> None:
        self.builder, self.sequences, self.parameters = popart.Builder(), sequences, 0
        self.ops: Any = self.builder.aiOnnx
        self.own: Any = self.builder.aiGraphcore
        ids = popart.TensorInfo("INT32", [sequences * LENGTH])
        tokens, positions, labels = (self.builder.addInputTensor(ids) for _ in range(3))
        with self.builder.virtualGraph(0), self.builder.nameScope("embeddings"):
            words = self.ops.gather([self.weight(VOCABULARY, WIDTH), tokens])
            places = self.ops.gather([self.weight(512, WIDTH), positions])
            x = self.norm(self.ops.add([words, places]))
        for layer, ipu in enumerate(self.IPU_OF_LAYER):
            with self.builder.virtualGraph(ipu), self.builder.nameScope(f"layer.{layer}"):
                x = self.residual(x, self.attention(x))
                wide = self.own.gelu([self.dense(x, WIDTH, 4 * WIDTH)])
                x = self.residual(x, self.dense(wide, 4 * WIDTH, WIDTH))
        with self.builder.virtualGraph(IPUS - 1), self.builder.nameScope("head"):
            x = self.norm(self.own.gelu([self.dense(x, WIDTH, WIDTH)]))
            scores = self.ops.softmax([self.dense(x, WIDTH, VOCABULARY)], 1)
            self.loss = self.own.nllloss([scores, labels])

    def weight(self, *shape: int) -> str:
        self.parameters += int(np.prod(shape))
        return self.builder.addInitializedInputTensor(np.zeros(shape, np.float16), "weight")

    def dense(self, x: str, inputs: int, outputs: int) -> Any:
        product = self.ops.matmul([x, self.weight(inputs, outputs)])
        return self.ops.add([product, self.weight(outputs)])

    def norm(self, x: str) -> Any:
        return self.own.groupnormalization([x, self.weight(WIDTH), self.weight(WIDTH)], 1)[0]

    def residual(self, x: str, change: str) -> Any:
        return self.norm(self.ops.add([x, self.ops.dropout([change], 1, 0.1)[0]]))

    def attention(self, x: str) -> Any:
        def heads(order: list[int]) -> Any:
            shape = [self.sequences, LENGTH, HEADS, WIDTH // HEADS]
            return self.ops.transpose([self.own.reshape(self.dense(x, WIDTH, WIDTH), shape)], order)

        scores = self.ops.matmul([heads([0, 2, 1, 3]), heads([0, 2, 3, 1])])
        weights = self.ops.softmax([self.own.scale([scores], (WIDTH / HEADS) ** -0.5)], 3)
        mixed = self.ops.matmul([self.ops.dropout([weights], 1, 0.1)[0], heads([0, 2, 1, 3])])
        joined = self.own.reshape(self.ops.transpose([mixed], [0, 2, 1, 3]), [-1, WIDTH])
        return self.dense(joined, WIDTH, WIDTH)

    def session(self, **settings: Any) -> popart.TrainingSession:
        """A session for Mk2s with Adam. The keywords are options."""
        options = popart.SessionOptions()
        options.virtualGraphMode = popart.VirtualGraphMode.Manual
        options.enablePipelining = options.enableGradientAccumulation = True
        options.accumulationFactor = MICRO_BATCHES
        for name, value in settings.items():
            setattr(options, name, value)
        device = popart.DeviceManager().createOfflineIpuFromSystemString("ipu2", IPUS)
        model, flow = self.builder.getModelProto(), popart.DataFlow(1, [self.loss])
        return popart.TrainingSession(
            model, flow, self.loss, popart.Adam({}), device, userOptions=options
        )


def measure(sequences: int, rounds: int) -> dict[str, str]:
    bert, compiling, estimating = Bert(sequences), [], []
    for _ in range(rounds):
        start = time.perf_counter()
        session = bert.session()
        session.prepareDevice(loadEngine=False)
        compiled = time.perf_counter()
        report = session.getSummaryReport()
        compiling.append(compiled - start)
        estimating.append(time.perf_counter() - compiled)
    return {
        "sequences in a micro-batch": str(sequences),
        "outcome": "does not fit, with remedies" if "DOES NOT FIT" in report else "fits",
        "seconds to import and compile": f"{median(compiling):.2f}",
        "seconds for the estimate": f"{median(estimating):.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print_setup(["tremula"], 1)
    title = f"BERT-base in training over {IPUS} IPUs (goal: an estimate in {GOAL_SECONDS} s)"
    print_table(title, [measure(sequences, rounds) for sequences in (2, 16)])


if __name__ == "__main__":
    main()
