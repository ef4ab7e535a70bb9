"""Every attribute of `IPUConfig`: its default, its class, and what it does here or why nothing.

`IPUConfig`, its checks and docs/tensorflow-options.md come from this table. A name of the form
`attribute:key` is an entry of a dict.
"""

from typing import Any

from popart._option_table import Effect, Option
from popart._profiling import OPTION_ROWS

from . import enums

_ROWS: dict[Effect, dict[str, dict[str, Any]]] = {
    Effect.ACTS: {
        "The logical IPUs of each device. A program has as many replicas as fit in them. "
        "An entry of `select_ipus` is a device of one IPU.": {
            "auto_select_ipus": [],
            "select_ipus": [],
        },
        "Forward values are computed again for the backward pass: by stages in a pipeline, and "
        "otherwise where that lowers the peak of memory most.": {"allow_recompute": False},
        "`PRE_COMPILE` compiles, fills the cache and returns zeros. `NEVER` compiles and then "
        "raises. The other two run.": {"device_connection.type": enums.DeviceConnectionType.ALWAYS},
        "In Keras, optimizer state of at least this many bytes is off chip: in a mapped file, if "
        "`TREMULA_OFFLOAD_DIR` names a folder.": {
            "device_connection.enable_remote_buffers": False,
            "optimizations.minimum_remote_tensor_size": 128,
        },
        "The fault stops the run, with an error that names the op, its layer and the element.": {
            "floating_point_behaviour.inv": False,
            "floating_point_behaviour.div0": False,
            "floating_point_behaviour.oflo": False,
        },
        "A float16 overflow gives NaN. Otherwise it saturates.": {
            "floating_point_behaviour.nanoo": False
        },
        "Stochastic rounding to float16.": {
            "floating_point_behaviour.esr": enums.StochasticRoundingBehaviour.OFF
        },
        "Turns on the other five.": {"floating_point_behaviour.set_all": False},
        "Fused norms subtract the mean before they square.": {"norms.use_stable_statistics": False},
        "So many neighbouring replicas share the statistics of a fused batch norm.": {
            "norms.experimental.distributed_batch_norm_replica_group_size": 1
        },
        "The replicas of all these processes train together. They must be those of `poprun`.": {
            "experimental.multi_replica_distribution.process_count": 0,
            "experimental.multi_replica_distribution.process_index": 0,
        },
        "Host copies are merged into one step in and one step out.": {
            "optimizations.merge_infeed_io_copies": True
        },
        "Sums over replicas are merged into steps of up to this many bytes.": {
            "optimizations.maximum_cross_replica_sum_buffer_size": 0
        },
        "The order of steps, and so the peak of memory.": {
            "scheduling.algorithm": enums.SchedulingAlgorithm.CHOOSE_BEST
        },
        'With "half", float16 products round their running sums.': {
            "matmuls.poplar_options:partialsType": "float",
            "convolutions.poplar_options:partialsType": "float",
        },
        "Whether called graphs are copied into their callers.": {
            "compilation_poplar_options:opt.enableInlining": "true"
        },
        **{
            note: {f"compilation_poplar_options:{key}": x for key, x in defaults.items()}
            for note, defaults in OPTION_ROWS.items()
        },
    },
    Effect.ALWAYS_ON: {
        "Values that are equal on all replicas round alike, so weights never drift apart.": {
            "experimental.enable_prng_stability": False
        },
        "Results have the same bits in every run and on any number of threads.": {
            "compilation_poplar_options:target.deterministicWorkers": "false"
        },
    },
    Effect.IPU_ESTIMATE: {
        "The kind of IPU. The first holds if it is set.": {
            "device_connection.version": "",
            "ipu_model.version": "ipu2",
        },
        "These tiles do not compute, and transfers overlap with the work of the others.": {
            "io_tiles.num_io_tiles": 0
        },
        "Whether equal ops share their code.": {"optimizations.enable_graph_outlining": True},
        "The share of a tile that one op may use.": {
            "matmuls.poplar_options:availableMemoryProportion": "0.6",
            "convolutions.poplar_options:availableMemoryProportion": "0.6",
        },
    },
    Effect.NO_MEANING: {
        "There are no tiles, links or exchanges.": {
            "selection_order": enums.SelectionOrder.AUTO,
            "io_tiles.place_ops_on_io_tiles": False,
            "io_tiles.available_memory_proportion": 0.9,
            "experimental.always_rearrange_copies_on_the_host": False,
            "optimizations.maximum_inter_ipu_copies_buffer_size": 0,
            "optimizations.maximum_send_recv_cluster_size": 0,
            "convolutions.poplar_options:gatherConvOutput": "false",
            "convolutions.poplar_options:enableConvDithering": "false",
            "compilation_poplar_options:opt.internalExchangeOptimisationTarget": "cycles",
        },
        "There is no simulator.": {
            "ipu_model.compile_ipu_code": True,
            "ipu_model.tiles_per_ipu": 0,
        },
        "Entries that this page does not name steer Poplar's libraries.": {
            "compilation_poplar_options": {},
            "gcl_poplar_options": {},
            "matmuls.poplar_options": {},
            "convolutions.poplar_options": {},
            "slices.poplar_options": {},
            "pooling.poplar_options": {},
            "matmuls.clear_pass_type": False,
        },
        "There is no Poplar graph to write.": {"serialization_output_folder": ""},
        "These steer passes of the IPU's compiler that Tremula has no counterpart of.": {
            "scheduling.maximum_scheduler_lookahead_depth": 5,
            "scheduling.maximum_scheduler_search_space_size": 64,
            "optimizations.maximum_reduce_many_buffer_size": 0,
            "optimizations.math.dot_strength": True,
            "optimizations.combine_embedding_lookups": False,
            "optimizations.combine_matmuls": False,
            "optimizations.enable_gather_simplifier": True,
            "optimizations.enable_dynamic_slice_replacement": True,
            "optimizations.merge_remote_buffers": enums.MergeRemoteBuffersBehaviour.IF_BENEFICIAL,
        },
        "Leave to reassociate is never used.": {
            "optimizations.math.fast": False,
            "optimizations.enable_fast_math": False,
        },
        "Batches are read where `tf.data` put them. `Dataset.prefetch` fetches ahead.": {
            "optimizations.prefetch_data_streams": True
        },
        "The ops that these belong to are not offered.": {
            "experimental.enable_remote_buffer_embedding": False,
            "optimizations.maximum_reduce_scatter_buffer_size": 0,
            "optimizations.maximum_all_gather_buffer_size": 0,
            "optimizations.triangular_solve_expander_block_size": 0,
            "optimizations.cholesky_block_size": 0,
        },
    },
}

OPTIONS = {
    name: Option(name, default, effect, note)
    for effect, notes in _ROWS.items()
    for note, defaults in notes.items()
    for name, default in defaults.items()
}

ATTRIBUTES = {name: option for name, option in OPTIONS.items() if ":" not in name}
