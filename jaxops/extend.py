"""What a front end may use beyond the operators: `onnx_bridge` imports nothing else of `jaxops`.

The first three groups of `__all__` are for writing an operator. The rest are for an importer of models, which traces
whole graphs, has constant weights, and saves what it compiles. These names follow the library's insides, so unlike
those of `jaxops` they may change between releases.
"""

from jaxops._core.arithmetic import exact_divide, rounded
from jaxops._core.axes import normalize_axes, normalize_axis
from jaxops._core.buckets import bucket
from jaxops._core.choices import check_choice
from jaxops._core.control import cond, scan, vary_together, while_loop
from jaxops._core.jit import operator
from jaxops._core.machine import aligned_empty, core_count
from jaxops._core.meshes import call_auto_sharded
from jaxops._core.overflow import spoiled
from jaxops._core.padded import Tensor
from jaxops._core.padding import (
    AnyArray,
    Plain,
    fill,
    harmless,
    is_padded,
    match,
    on_device,
    padded,
    raw,
    refit,
    require_static,
    reserve,
    valid,
    with_axis,
)
from jaxops._core.rules import Rule, along, aware, batched, elementwise, reducing, same_shape
from jaxops._core.settings import PRECISIONS, active_schedule, current_platform, thread_limit
from jaxops._core.shape_pass import ShapePass
from jaxops._core.shapes import permutation, range_length, reshaped, split_sizes
from jaxops._core.size import (
    Dim,
    NeedsExact,
    Number,
    Size,
    agree,
    ancestors,
    apply,
    equal,
    hint,
    is_one,
    maximum,
    resolved,
    select,
)
from jaxops._core.size_trace import SizeTrace
from jaxops._core.slices import slice_ranges
from jaxops._core.windows import Window
from jaxops._kernels.compiler import cpu_compiler_options
from jaxops._kernels.cpu.indexing import index_range
from jaxops._kernels.cpu.library import available as available_instructions
from jaxops._kernels.cpu.library import current_name as current_instructions
from jaxops._kernels.cpu.library import describe as describe_kernels
from jaxops._kernels.cpu.library import is_usable as uses_own_kernels
from jaxops._kernels.cpu.library import load_kernels
from jaxops._kernels.cpu.spare import unwritten
from jaxops._kernels.schedules import empty_schedule, schedule_content
from jaxops._lower.deferred import lowered, will_be_lowered
from jaxops._lower.program import Program
from jaxops._ops.attention import attend
from jaxops._ops.cache import Decoding, decode, gather_beams
from jaxops._ops.casting import decode_float6, encode_float6, is_float, reinterpret, widened, widened_floats
from jaxops._ops.dynamic.ranges import sized_range
from jaxops._ops.dynamic.selection import coordinates, find_true
from jaxops._ops.dynamic.suppression import find_kept
from jaxops._ops.dynamic.uniqueness import find_groups
from jaxops._ops.empty_bins import stft_without_zeros
from jaxops._ops.experts import Experts, prepare_experts, prepare_quantized_experts
from jaxops._ops.forest.layout import Branches, Votes, Walk, lay_out_trees
from jaxops._ops.forest.walk import walk_tables
from jaxops._ops.gather import gather_as_slice
from jaxops._ops.indices import tuple_depth
from jaxops._ops.ngrams import count_grams
from jaxops._ops.powers import power
from jaxops._ops.quantization.gguf import FORMATS as GGUF_FORMATS
from jaxops._ops.quantization.gguf import decode_gguf
from jaxops._ops.quantization.weights import gather_dequantized, matmul_in_blocks
from jaxops._ops.rounding_lstm import rounding_lstm
from jaxops._ops.spectral_weights import frequency_bins
from jaxops._primitives.constant import FEW, Constant
from jaxops._primitives.epilogue import activation

__all__ = [  # noqa: RUF022  grouped by purpose
    # Declaring an operator. `operator` takes a padding rule, which is usually one of these kinds
    "AnyArray",
    "Plain",
    "Rule",
    "Tensor",
    "along",
    "aware",
    "batched",
    "elementwise",
    "operator",
    "reducing",
    "same_shape",
    # Checking its arguments
    "Window",
    "check_choice",
    "index_range",
    "normalize_axes",
    "normalize_axis",
    "tuple_depth",
    # Writing a padding rule of one's own
    "fill",
    "is_padded",
    "match",
    "on_device",
    "padded",
    "raw",
    "refit",
    "require_static",
    "reserve",
    "valid",
    "with_axis",
    # Run-time sizes, and the shapes that are computed from them
    "Dim",
    "NeedsExact",
    "Number",
    "Size",
    "agree",
    "ancestors",
    "apply",
    "equal",
    "hint",
    "is_one",
    "maximum",
    "permutation",
    "range_length",
    "reshaped",
    "resolved",
    "select",
    "slice_ranges",
    "split_sizes",
    # Tracing a program with open sizes, and replaying its shape pass
    "ShapePass",
    "SizeTrace",
    "bucket",
    "harmless",
    "spoiled",
    # Control flow and calls that work on any mesh
    "call_auto_sharded",
    "cond",
    "scan",
    "vary_together",
    "while_loop",
    # Element types, and arithmetic that XLA must not rewrite
    "decode_float6",
    "encode_float6",
    "exact_divide",
    "is_float",
    "power",
    "reinterpret",
    "rounded",
    "widened",
    "widened_floats",
    # The lowering pass
    "Constant",
    "FEW",
    "activation",
    "Program",
    "lowered",
    "will_be_lowered",
    # Weights in the forms that the experts and the trees read fastest
    "Branches",
    "Experts",
    "Votes",
    "Walk",
    "lay_out_trees",
    "prepare_experts",
    "prepare_quantized_experts",
    "walk_tables",
    # Selecting by value at full capacity, for a front end that trims the result itself
    "coordinates",
    "find_groups",
    "find_kept",
    "find_true",
    # Forms of operators that only files of models ask for. Their run-time sizes must be `Size`s
    "Decoding",
    "GGUF_FORMATS",
    "attend",
    "count_grams",
    "decode",
    "decode_gguf",
    "frequency_bins",
    "gather_as_slice",
    "gather_beams",
    "gather_dequantized",
    "matmul_in_blocks",
    "rounding_lstm",
    "sized_range",
    "stft_without_zeros",
    # The settings that steer lowerings, which a front end fixes for a model and saves with its executables
    "PRECISIONS",
    "active_schedule",
    "cpu_compiler_options",
    "current_platform",
    "empty_schedule",
    "schedule_content",
    # The machine, and the CPU's kernels
    "aligned_empty",
    "available_instructions",
    "core_count",
    "current_instructions",
    "describe_kernels",
    "load_kernels",
    "thread_limit",
    "unwritten",
    "uses_own_kernels",
]
