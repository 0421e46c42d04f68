"""The structs that Python fills in and the compiled kernels read. Every field takes 8 bytes.

Python gives a pointer as a numpy array, or None if the kernel does not read it. A kernel's struct is named after the
kernel: `NormArgs` is for `norm`. Running an engine imports this module, and not Numba.
"""

from enum import IntEnum
from typing import Annotated, Any, NamedTuple

# A pointer is annotated with the type that it points to.
Floats = Annotated[Any, "float32"]
Ints = Annotated[Any, "int64"]
Bytes = Annotated[Any, "uint8"]


class Rows(NamedTuple):
    """A matrix of activations, with a row for each token."""

    data: Floats
    stride: int  # the floats from one row to the next
    width: int


# The thread pool


class Instruction(NamedTuple):
    """One kernel, to be called for each of `num_items[0] * tasks_per_item` tasks. The tasks may run in any order."""

    kernel: int  # the address of a function of (arguments, task, thread)
    arguments: Bytes
    num_items: Ints  # such as the tokens of the step
    tasks_per_item: int
    max_serial_tasks: int  # so few tasks take less time than sharing them out would


Instructions = Annotated[Any, Instruction]


class Pool(NamedTuple):
    """What a pool's threads share. Each pointer is to a cache line of its own."""

    num_threads: int
    futex_syscall: int  # its number, which depends on the architecture
    queues: Ints  # `QUEUE_STRIDE` words for each thread
    num_unfinished: Ints  # the current instruction's tasks that are not done
    leader_is_asleep: Ints
    workers_are_asleep: Ints


QUEUE_STRIDE = 16  # two cache lines, since processors fetch them in pairs


# Kernels that have a task for each row


class AddArgs(NamedTuple):
    x: Rows
    y: Rows
    out: Rows


class ScaleArgs(NamedTuple):
    x: Rows
    out: Rows
    factor: float
    cap: float  # 0 is no cap


class NormArgs(NamedTuple):
    x: Rows
    out: Rows
    size: int  # the channels that are normalized together: a row's, or a head's
    weight: Floats
    bias: Floats
    is_layer_norm: int
    eps: float


class ActivationKind(IntEnum):
    """The values of `ModelSpec.activation`."""

    SILU = 0
    GELU = 1
    GELU_NEW = 2
    RELU = 3


class ActivateArgs(NamedTuple):
    x: Rows
    out: Rows
    kind: int
    is_gated: int  # x has the gate's channels before those to activate


class GatherRowsArgs(NamedTuple):
    x: Rows
    out: Rows
    indices: Ints


class GatherColumnsArgs(NamedTuple):
    x: Rows
    out: Rows
    indices: Ints


class QuantizeArgs(NamedTuple):
    x: Rows
    out: Rows  # for each block: its int8 levels, their scale, and minus their sum
    block_size: int


class RoundToFp8Args(NamedTuple):
    x: Rows
    out: Rows


# Matrix products


class Product(NamedTuple):
    """out = initial + x @ panel, for some rows of x and one panel of weights. Strides are in floats."""

    num_rows: int
    depth: int  # the inputs to sum over
    x: Floats  # as `QuantizeArgs.out`, if the weights are integers
    x_stride: int
    initial: Floats
    initial_stride: int
    out: Floats
    out_stride: int
    weights: Bytes
    prefetch: Bytes  # as many bytes as the panel has are fetched from here on, for a later product
    scales: Bytes
    zero_points: Bytes
    group_shift: int  # a group of weights has 2 ** group_shift blocks


class Panels(NamedTuple):
    """One array of a packed matrix."""

    data: Bytes
    stride: int  # the bytes from one panel to the next


class RowBatch(NamedTuple):
    """The rows that one expert multiplies. A dense matrix is expert 0."""

    expert: int
    start: int
    stop: int


RowBatches = Annotated[Any, RowBatch]


class Outlier(NamedTuple):
    """What a panel's stored weight lacks of the true one."""

    input: int
    output: int  # within the panel
    difference: float


Outliers = Annotated[Any, Outlier]


class MatmulArgs(NamedTuple):
    """There is a task for each panel of each batch."""

    x: Rows
    out: Rows
    batches: RowBatches
    product: int  # the address of the product function for the weights' format
    tile_rows: int  # the most rows that the function multiplies in one pass over the weights
    num_panels: int  # of each expert
    depth: int
    weights: Panels
    scales: Panels
    zero_points: Panels
    group_shift: int
    bias: Floats
    bias_stride: int  # the floats from one panel's bias to the next
    has_outliers: int
    outliers: Outliers
    outlier_starts: Ints


# Attention


class TokenInfo(NamedTuple):
    """Where one of a step's tokens is."""

    position: int
    rotary_row: int  # its position, or with longrope, its row of the rotary tables
    block: int  # the block of the KV cache that gets its key and value
    first_partial: int
    num_partials: int


class QueryTile(NamedTuple):
    """Neighbouring tokens of one sequence, and the chunks of keys that one task attends to for them."""

    first_token: int
    num_tokens: int
    table_start: int  # where the sequence's block table starts
    first_chunk: int
    stop_chunk: int


TokenInfos = Annotated[Any, TokenInfo]
QueryTiles = Annotated[Any, QueryTile]


class PlanAttentionArgs(NamedTuple):
    """There is one task."""

    # These five are from the `PagedStep`.
    num_seqs: Ints
    query_starts: Ints
    seq_lens: Ints
    long_rope: Ints
    block_tables: Ints
    table_width: int
    rope_switch: int
    tile_tokens: int
    min_tiles: int  # with fewer tiles the threads would lack work, so each chunk of keys gets a tile of its own
    max_partials: int
    # These three are the outputs.
    tokens: TokenInfos
    tiles: QueryTiles
    num_tiles: Ints


class AttentionBuffers(NamedTuple):
    """What the three kernels of one layer's attention share. The sizes are those of `AttentionSizes`."""

    head_size: int
    value_size: int
    num_kv_heads: int
    group_size: int
    tokens: TokenInfos
    kv_cache: Rows  # a row for each block, from this layer's first head on
    queries: Rows  # a row for each KV head, of [tokens, group, head size]
    partials: Rows  # a row for each head of each partial result
    scratch: Rows  # a row for each thread


class StoreKvArgs(NamedTuple):
    """There is a task for each token."""

    buffers: AttentionBuffers
    q: Rows
    k: Rows
    v: Rows
    cos: Rows  # these two have a width of 0 in a layer that has no rotary embedding
    sin: Rows
    is_interleaved: int


class AttendArgs(NamedTuple):
    """There is a task for each tile and KV head."""

    buffers: AttentionBuffers
    tiles: QueryTiles
    num_tiles: Ints
    block_tables: Ints
    product: int  # the address of the product function for float32
    zeros: Floats
    scale: float
    cap: float  # 0 is no cap
    window: int
    slopes: Floats  # ALiBi's, or zeros


class MergePartialsArgs(NamedTuple):
    """There is a task for each token."""

    buffers: AttentionBuffers
    out: Rows
    sinks: Floats
    has_sinks: int


# Mixtures of experts. An assignment is one token's choice of one expert.


class ChooseExpertsArgs(NamedTuple):
    """There is a task for each token."""

    router_logits: Rows  # these are overwritten
    num_chosen: int
    is_normalised: int
    # These two are the outputs, for each assignment.
    experts: Ints
    weights: Floats


class SortByExpertArgs(NamedTuple):
    """There is one task."""

    num_tokens: Ints
    num_chosen: int
    num_experts: int
    experts: Ints
    next_rows: Ints  # scratch, for each expert
    # The rest are the outputs.
    row_of_assignment: Ints
    token_of_row: Ints
    num_rows: Ints
    batches: RowBatches
    num_batches: Ints


class SwigluArgs(NamedTuple):
    """There is a task for each row. `Experts` describes the constants."""

    x: Rows
    out: Rows
    alpha: float
    beta: float
    limit: float


class CombineExpertsArgs(NamedTuple):
    """There is a task for each token."""

    x: Rows
    out: Rows
    num_chosen: int
    row_of_assignment: Ints
    weights: Floats
