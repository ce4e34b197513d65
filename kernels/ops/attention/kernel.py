"""Flash attention in Triton: out = softmax(scale * q k' + mask) v, with no score matrix in memory.

For each query, m is the running maximum of its scores, l is the sum of exp(score - m), and
lse = m + log(l) is the log-sum-exp. All of these are in base 2, because exp2 is one instruction.

    sizes   = (heads, group, queries, keys, d, d_v)
    strides = (column stride, row stride, head stride, batch strides...), for each tensor

`heads` has the sizes of the query's leading dimensions, fastest first: (heads, batch, ...). Each
`group` neighbouring query heads share one head of keys and values. A query or a key has d features
and a value has d_v, and tiles pad those to D and D_V, which are powers of two.

With dropout, `dropout` is (threshold, scale). Without it, that and `seed_ptr` are None, and the
compiler leaves out every line that uses them.
"""

import triton
import triton.language as tl

from ...backends.triton.helpers import coordinates, multiple_of

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)  # The lowest finite float32.


@triton.jit
def head_start(ptr, strides, place):
    """Return where the head at the coordinates `place` starts. It may be past 2^31 elements."""
    for dim in tl.static_range(len(place)):
        ptr += place[dim].to(tl.int64) * strides[2 + dim]
    return ptr


@triton.jit
def head_number(place, heads):
    """Count the query heads from 0. The log-sum-exp is contiguous, with one row for each."""
    number = place[len(place) - 1].to(tl.int64)
    for dim in tl.static_range(len(place) - 2, -1, -1):
        number = number * heads[dim] + place[dim]
    return number


@triton.jit
def matrix(ptr, strides, place, rows, columns):
    """Return one head of a tensor, as load_tile and store_tile take it."""
    return head_start(ptr, strides, place), rows, columns, strides[1], strides[0]


@triton.jit
def describe(head, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Turn a matrix into a tensor descriptor, whose tiles the GPU's copy engine fetches."""
    ptr, rows, columns, row_stride, _ = head
    return tl.make_tensor_descriptor(ptr, [rows, columns], [row_stride, 1], [ROWS, COLUMNS])


@triton.jit
def load_tile(head, first, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Load ROWS rows from `first` on. Whatever lies outside the matrix reads as zero."""
    if isinstance(head, tl.tensor_descriptor):
        return head.load([first, 0])
    else:
        ptr, rows, columns, row_stride, column_stride = head
        row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
        ptr += tl.cast(first, tl.int64) * row_stride
        at = row.to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
        return tl.load(ptr + at, (row < rows - first) & (column < columns), other=0)


@triton.jit
def store_tile(head, first, tile):
    ptr, rows, columns, row_stride, column_stride = head
    row, column = first + tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    at = row.to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
    tl.store(ptr + at, tile, (row < rows) & (column < columns))


@triton.jit
def own_tile(tiles, heads, band):
    """Return this program's tile, and the coordinates of its head.

    Programs start roughly in order. `band` heads, few enough for the L2 cache, all start their tile
    0, then their tile 1, and so on. If tile 0 is the longest job, the GPU ends on short ones.
    """
    program, head_count = tl.program_id(0), tl.num_programs(0) // tiles
    first_head, index = program // (band * tiles) * band, program % (band * tiles)
    width = tl.minimum(band, head_count - first_head)
    return index // width, coordinates(first_head + index % width, heads)


@triton.constexpr_function
def has_float64_tensor_cores():
    """An A100 and an H100 multiply float64 tiles as fast as float32 ones."""
    gpu = tl.target_info.current_target()
    return gpu is not None and gpu.arch in (80, 90)


@triton.jit
def scores(
    a, b, scale, query, key, sizes, mask_ptr, mask_strides,
    CAUSAL: tl.constexpr, EDGE: tl.constexpr,
):  # fmt: skip
    """Return a tile of scores in base 2, with -inf wherever the query may not see the key.

    a and b are tiles of queries and keys, in either order. `query` and `key` number the result's
    rows and columns accordingly. Only an EDGE tile crosses the diagonal or passes the last key.
    """
    _, _, queries, keys, _, _ = sizes
    if a.dtype == tl.float32 and has_float64_tensor_cores():
        # exp magnifies a score's error, and a float32 sum is rounded after every term.
        a, b = a.to(tl.float64), b.to(tl.float64)
        products = tl.dot(a, tl.trans(b), out_dtype=tl.float64).to(tl.float32)
    else:
        products = tl.dot(a, tl.trans(b), input_precision="ieee")
    s = products * (scale * LOG2_E)
    if mask_ptr is not None:
        at = query.to(tl.int64) * mask_strides[1] + key.to(tl.int64) * mask_strides[0]
        mask = tl.load(mask_ptr + at, (query < queries) & (key < keys), other=0)
        if mask.dtype.is_floating():
            # Models mask with the lowest finite float, which must stay finite in base 2.
            bias = mask.to(tl.float32) * LOG2_E
            bias = tl.where((bias < LOWEST) & (mask > float("-inf")), LOWEST, bias)
            s = tl.fma(products, scale * LOG2_E, bias)
        else:
            s = tl.where(mask, s, float("-inf"))
    if EDGE:
        s = tl.where((key < keys) & (key <= query) if CAUSAL else key < keys, s, float("-inf"))
    return s


@triton.jit
def visible_keys(first, keys, CAUSAL: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr):
    """For the queries from `first` on, return where the keys' edge tiles begin, and their end."""
    seen_by_all, seen_by_any = keys, keys
    if CAUSAL:
        seen_by_all, seen_by_any = tl.minimum(first, keys), tl.minimum(first + BLOCK_Q, keys)
    return seen_by_all // BLOCK_K * BLOCK_K, seen_by_any


@triton.jit
def shift_for(m):
    """Return what to subtract before exp2. While all is -inf, subtracting m would give NaN."""
    return tl.where(m == float("-inf"), 0.0, m)


@triton.jit
def dropout_factors(seed_ptr, dropout, head, first, first_key, BLOCK_Q, BLOCK_K):
    """Return 0 or the scale for each score of a tile. The mask does not depend on the tiling.

    Queries that differ only in bit 3 share a Philox counter, as do such keys, and those two bits
    choose the word. Tensor cores leave these four scores in one thread, whether the tile has a row
    for each query or for each key, so the compiler makes one call for all four.
    """
    threshold, scale = dropout
    seed = tl.load(seed_ptr).to(tl.uint32) | tl.load(seed_ptr + 1).to(tl.uint64) << 32
    query = multiple_of(first, BLOCK_Q) + tl.arange(0, BLOCK_Q)[:, None]
    key = multiple_of(first_key, BLOCK_K) + tl.arange(0, BLOCK_K)[None, :]
    c0, c1 = tl.broadcast(key & ~8, query & ~8)
    c2, c3 = tl.full(c0.shape, head, tl.int32), tl.zeros_like(c0)
    w0, w1, w2, w3 = tl.philox(seed, c0, c1, c2, c3)
    low = key & 8 == 0
    word = tl.where(query & 8 == 0, tl.where(low, w0, w1), tl.where(low, w2, w3))
    return tl.where(word >= tl.cast(threshold, tl.uint32), scale, 0.0)


@triton.jit
def update(m, l, total, s, v, z=1.0):
    """The online softmax: take one more tile into m, l and the weighted total of the values.

    Dropout comes after the softmax, so its factors z change the total and not l.
    """
    new_m = tl.maximum(m, tl.max(s, axis=1))
    shift = shift_for(new_m)
    p, rescale = tl.exp2(s - shift[:, None]), tl.exp2(m - shift)
    total = tl.dot((p * z).to(v.dtype), v, total * rescale[:, None], input_precision="ieee")
    return new_m, l * rescale + tl.sum(p, axis=1), total


@triton.jit
def finish(m, l, total, lse_ptr, residue_ptr, row, exists):
    """Store the log-sum-exp, and return the output. A query that saw no key gets zeros.

    A huge m rounds log(l) away. Where that matters, the residue keeps what lse has lost.
    """
    m, l = shift_for(m), tl.where(l == 0, 1.0, l)
    lse = m + tl.log2(l)
    tl.store(lse_ptr + row, lse, exists)
    if residue_ptr is not None:
        tl.store(residue_ptr + row, (m - lse) + tl.log2(l), exists)
    return total * (1 / l)[:, None]


@triton.jit
def attention(
    q_ptr, k_ptr, v_ptr, mask_ptr, out_ptr, lse_ptr, residue_ptr,
    q_strides, k_strides, v_strides, mask_strides, out_strides, sizes, scale, band,
    seed_ptr, dropout, CAUSAL: tl.constexpr, DESCRIPTORS: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, D: tl.constexpr, D_V: tl.constexpr,
):  # fmt: skip
    """A program keeps one tile of queries, and the keys and values stream past it."""
    heads, group, queries, keys, d, d_v = sizes
    tiles = tl.cdiv(queries, BLOCK_Q)
    tile, place = own_tile(tiles, heads, band)
    first = (tiles - 1 - tile) * BLOCK_Q  # The last queries see the most keys, so they start first.
    query = first + tl.arange(0, BLOCK_Q)

    kv_place = (place[0] // group,) + place[1:]
    k_head = matrix(k_ptr, k_strides, kv_place, keys, d)
    v_head = matrix(v_ptr, v_strides, kv_place, keys, d_v)
    if DESCRIPTORS:
        k_head, v_head = describe(k_head, BLOCK_K, D), describe(v_head, BLOCK_K, D_V)
    if mask_ptr is not None:
        mask_ptr = head_start(mask_ptr, mask_strides, place)
    q = load_tile(matrix(q_ptr, q_strides, place, queries, d), first, BLOCK_Q, D)

    m, l = tl.full((BLOCK_Q,), float("-inf"), tl.float32), tl.zeros((BLOCK_Q,), tl.float32)
    total = tl.zeros((BLOCK_Q, D_V), tl.float32)
    edge, end = visible_keys(first, keys, CAUSAL, BLOCK_Q, BLOCK_K)
    for EDGE in tl.static_range(2):  # The loop is compiled twice: for whole tiles, and for edges.
        for start in range(edge if EDGE else 0, end if EDGE else edge, BLOCK_K):
            key = start + tl.arange(0, BLOCK_K)
            k = load_tile(k_head, start, BLOCK_K, D)
            v = load_tile(v_head, start, BLOCK_K, D_V)
            s = scores(
                q, k, scale, query[:, None], key[None, :], sizes, mask_ptr, mask_strides,
                CAUSAL, EDGE,
            )  # fmt: skip
            z = 1.0  # The compiler drops a product with a constant 1.
            if dropout is not None:
                head = head_number(place, heads)
                z = dropout_factors(seed_ptr, dropout, head, first, start, BLOCK_Q, BLOCK_K)
            m, l, total = update(m, l, total, s, v, z)

    row = head_number(place, heads) * queries + query
    out = finish(m, l, total, lse_ptr, residue_ptr, row, query < queries)
    store_tile(matrix(out_ptr, out_strides, place, queries, d_v), first, out)


# Backward recomputes the probabilities as p = exp(s - lse). With dp = dout v', softmax's backward
# gives ds = p * (dp - delta), where delta = sum(p * dp) = sum(dout * out). Then
#
#     dq = scale * ds k        dk = scale * ds' q        dv = p' dout        dmask = ds
#
# dq is a sum over keys, and dk and dv are sums over queries. With a kernel for each direction,
# every sum belongs to one program, and no atomics are needed.
#
# Dropout makes out = (p * z) v. So dv takes p * z in place of p, dp is multiplied by z, and delta
# is still sum(dout * out).


@triton.jit
def attention_dq(
    q_ptr, k_ptr, v_ptr, mask_ptr, dout_ptr, lse_ptr, residue_ptr, stats_ptr, out_ptr, dq_ptr,
    q_strides, k_strides, v_strides, mask_strides, dout_strides, out_strides, dq_strides,
    sizes, scale, band, seed_ptr, dropout, CAUSAL: tl.constexpr, DESCRIPTORS: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, D: tl.constexpr, D_V: tl.constexpr,
):  # fmt: skip
    """The same walk as forward. It runs first, and leaves a table for the other kernels.

    For each head, the table has three rows: delta, lse and the residue. They are padded to whole
    tiles, so that the inner loop of attention_dk_dv loads them aligned and without a mask.
    """
    heads, group, queries, keys, d, d_v = sizes
    tiles = tl.cdiv(queries, BLOCK_Q)
    tile, place = own_tile(tiles, heads, band)
    first = (tiles - 1 - tile) * BLOCK_Q
    query = first + tl.arange(0, BLOCK_Q)
    head, pitch = head_number(place, heads), tiles * BLOCK_Q

    dout = load_tile(matrix(dout_ptr, dout_strides, place, queries, d_v), first, BLOCK_Q, D_V)
    out = load_tile(matrix(out_ptr, out_strides, place, queries, d_v), first, BLOCK_Q, D_V)
    delta = tl.sum(dout.to(tl.float32) * out.to(tl.float32), axis=1)
    lse = tl.load(lse_ptr + head * queries + query, query < queries, other=0)
    stats_ptr += 3 * head * pitch + query
    tl.store(stats_ptr, delta)
    tl.store(stats_ptr + pitch, lse)
    residue = tl.zeros_like(lse)  # The compiler drops the subtraction of a constant 0.
    if residue_ptr is not None:
        residue = tl.load(residue_ptr + head * queries + query, query < queries, other=0)
        tl.store(stats_ptr + pitch + pitch, residue)

    if dq_ptr is not None:
        kv_place = (place[0] // group,) + place[1:]
        k_head = matrix(k_ptr, k_strides, kv_place, keys, d)
        v_head = matrix(v_ptr, v_strides, kv_place, keys, d_v)
        if DESCRIPTORS:
            k_head, v_head = describe(k_head, BLOCK_K, D), describe(v_head, BLOCK_K, D_V)
        if mask_ptr is not None:
            mask_ptr = head_start(mask_ptr, mask_strides, place)
        q = load_tile(matrix(q_ptr, q_strides, place, queries, d), first, BLOCK_Q, D)

        dq = tl.zeros((BLOCK_Q, D), tl.float32)
        edge, end = visible_keys(first, keys, CAUSAL, BLOCK_Q, BLOCK_K)
        for EDGE in tl.static_range(2):
            for start in range(edge if EDGE else 0, end if EDGE else edge, BLOCK_K):
                key = start + tl.arange(0, BLOCK_K)
                k = load_tile(k_head, start, BLOCK_K, D)
                v = load_tile(v_head, start, BLOCK_K, D_V)
                s = scores(
                    q, k, scale, query[:, None], key[None, :], sizes, mask_ptr, mask_strides,
                    CAUSAL, EDGE,
                )  # fmt: skip
                dp = tl.dot(dout, tl.trans(v), input_precision="ieee")
                if dropout is not None:
                    dp *= dropout_factors(seed_ptr, dropout, head, first, start, BLOCK_Q, BLOCK_K)
                ds = tl.exp2(s - lse[:, None] - residue[:, None]) * (dp - delta[:, None])
                dq = tl.dot(ds.to(k.dtype), k, dq, input_precision="ieee")
        store_tile(matrix(dq_ptr, dq_strides, place, queries, d), first, dq * scale)


@triton.jit
def load_stats(stats_ptr, pitch, query, RESIDUE: tl.constexpr):
    """Return delta, lse and the residue from one head's part of the table."""
    residue = tl.load(stats_ptr + pitch + pitch + query) if RESIDUE else 0.0
    return tl.load(stats_ptr + query), tl.load(stats_ptr + pitch + query), residue


@triton.jit
def attention_dk_dv(
    q_ptr, k_ptr, v_ptr, mask_ptr, dout_ptr, stats_ptr, dk_ptr, dv_ptr,
    q_strides, k_strides, v_strides, mask_strides, dout_strides, dk_strides, dv_strides,
    sizes, scale, pitch, band, kv_heads, seed_ptr, dropout,
    RESIDUE: tl.constexpr, CAUSAL: tl.constexpr, DESCRIPTORS: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, D: tl.constexpr, D_V: tl.constexpr,
):  # fmt: skip
    """A program keeps one tile of keys and values, and the queries of its whole group stream past.

    Tiles of scores have a row for each key here, so that p' and ds' need no transposing. Queries
    past the end need no mask, because their dout and delta are zero.
    """
    heads, group, queries, keys, d, d_v = sizes
    tile, kv_place = own_tile(tl.cdiv(keys, BLOCK_K), kv_heads, band)
    first = tile * BLOCK_K  # The first keys are seen by the most queries.
    key = first + tl.arange(0, BLOCK_K)
    k = load_tile(matrix(k_ptr, k_strides, kv_place, keys, d), first, BLOCK_K, D)
    v = load_tile(matrix(v_ptr, v_strides, kv_place, keys, d_v), first, BLOCK_K, D_V)

    # Queries before `begin` see none of these keys, and those from `whole` on see them all.
    begin, whole = 0, 0
    if CAUSAL:
        begin = first // BLOCK_Q * BLOCK_Q
        whole = tl.cdiv(tl.minimum(first + BLOCK_K, queries), BLOCK_Q) * BLOCK_Q

    dk, dv = tl.zeros((BLOCK_K, D), tl.float32), tl.zeros((BLOCK_K, D_V), tl.float32)
    for member in range(group):
        place = (kv_place[0] * group + member,) + kv_place[1:]
        q_head = matrix(q_ptr, q_strides, place, queries, d)
        dout_head = matrix(dout_ptr, dout_strides, place, queries, d_v)
        if DESCRIPTORS:
            q_head, dout_head = describe(q_head, BLOCK_Q, D), describe(dout_head, BLOCK_Q, D_V)
        mask_head = mask_ptr
        if mask_ptr is not None:
            mask_head = head_start(mask_ptr, mask_strides, place)
        stats_head = stats_ptr + 3 * head_number(place, heads) * pitch

        for EDGE in tl.static_range(2 if CAUSAL else 1):
            for start in range(begin if EDGE else whole, whole if EDGE else queries, BLOCK_Q):
                query = start + tl.arange(0, BLOCK_Q)
                q = load_tile(q_head, start, BLOCK_Q, D)
                dout = load_tile(dout_head, start, BLOCK_Q, D_V)
                delta, lse, residue = load_stats(stats_head, pitch, query, RESIDUE)
                s = scores(
                    k, q, scale, query[None, :], key[:, None], sizes, mask_head, mask_strides,
                    CAUSAL, EDGE,
                )  # fmt: skip
                p = tl.exp2(s - lse - residue)
                z = 1.0
                if dropout is not None:
                    head = head_number(place, heads)
                    z = dropout_factors(seed_ptr, dropout, head, start, first, BLOCK_Q, BLOCK_K).T
                dv = tl.dot((p * z).to(dout.dtype), dout, dv, input_precision="ieee")
                dp = tl.dot(v, tl.trans(dout), input_precision="ieee") * z
                dk = tl.dot((p * (dp - delta)).to(q.dtype), q, dk, input_precision="ieee")

    store_tile(matrix(dk_ptr, dk_strides, kv_place, keys, d), first, dk * scale)
    store_tile(matrix(dv_ptr, dv_strides, kv_place, keys, d_v), first, dv)


@triton.jit
def attention_sum_group(
    terms_ptr, total_ptr, terms_strides, total_strides, kv_heads, group, keys, d,
    BLOCK_K: tl.constexpr, D: tl.constexpr,
):  # fmt: skip
    """Finish dk or dv after a launch of attention_dk_dv that stored a term for each query head."""
    tiles = tl.cdiv(keys, BLOCK_K)
    kv_place = coordinates(tl.program_id(0) // tiles, kv_heads)
    first = tl.program_id(0) % tiles * BLOCK_K
    total = tl.zeros((BLOCK_K, D), tl.float32)
    for member in range(group):
        place = (kv_place[0] * group + member,) + kv_place[1:]
        total += load_tile(matrix(terms_ptr, terms_strides, place, keys, d), first, BLOCK_K, D)
    store_tile(matrix(total_ptr, total_strides, kv_place, keys, d), first, total)


@triton.jit
def attention_dmask(
    q_ptr, k_ptr, v_ptr, mask_ptr, dout_ptr, stats_ptr, dmask_ptr,
    q_strides, k_strides, v_strides, mask_strides, dout_strides, dmask_strides,
    sizes, scale, pitch, owned, summed, repeats, seed_ptr, dropout,
    ONE_ROW: tl.constexpr, ONE_COLUMN: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, D: tl.constexpr, D_V: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of the mask, and adds up ds over all the places that use that tile.

    Tiles of scores have the coordinates (key tile, query tile, head, batch...). `summed` has the
    sizes of those along which the mask broadcasts, `owned` has the others, and both have 1
    elsewhere. `repeats` is the product of `summed`.
    """
    heads, group, queries, keys, d, d_v = sizes
    own = coordinates(tl.program_id(0), owned)
    dmask = tl.zeros((BLOCK_Q, BLOCK_K), tl.float32)
    for repeat in range(repeats):
        step = coordinates(tl.cast(repeat, tl.int32), summed)
        first_key, first = (own[0] + step[0]) * BLOCK_K, (own[1] + step[1]) * BLOCK_Q
        place = (own[2] + step[2],)
        for dim in tl.static_range(3, len(own)):
            place += (own[dim] + step[dim],)
        kv_place = (place[0] // group,) + place[1:]
        query = first + tl.arange(0, BLOCK_Q)[:, None]
        key = first_key + tl.arange(0, BLOCK_K)[None, :]

        q = load_tile(matrix(q_ptr, q_strides, place, queries, d), first, BLOCK_Q, D)
        k = load_tile(matrix(k_ptr, k_strides, kv_place, keys, d), first_key, BLOCK_K, D)
        mask_head = head_start(mask_ptr, mask_strides, place)
        s = scores(q, k, scale, query, key, sizes, mask_head, mask_strides, False, True)

        dout = load_tile(matrix(dout_ptr, dout_strides, place, queries, d_v), first, BLOCK_Q, D_V)
        v = load_tile(matrix(v_ptr, v_strides, kv_place, keys, d_v), first_key, BLOCK_K, D_V)
        dp = tl.dot(dout, tl.trans(v), input_precision="ieee")
        if dropout is not None:
            head = head_number(place, heads)
            dp *= dropout_factors(seed_ptr, dropout, head, first, first_key, BLOCK_Q, BLOCK_K)

        stats_head = stats_ptr + 3 * head_number(place, heads) * pitch
        delta, lse, residue = load_stats(stats_head, pitch, query, True)
        dmask += tl.exp2(s - lse - residue) * (dp - delta)

    rows, columns = queries, keys
    if ONE_ROW:
        dmask, rows = tl.sum(dmask, axis=0, keep_dims=True), 1
    if ONE_COLUMN:
        dmask, columns = tl.sum(dmask, axis=1, keep_dims=True), 1
    first_key = own[0] * BLOCK_K
    dmask_ptr += first_key.to(tl.int64) * dmask_strides[0]
    dmask_head = matrix(dmask_ptr, dmask_strides, own[2:], rows, columns - first_key)
    store_tile(dmask_head, own[1] * BLOCK_Q, dmask)


# Decoding has a few queries and many keys, so tiles of queries would leave most of the GPU idle.
# The keys are split into chunks instead, and a second kernel merges the chunks' results.


@triton.jit
def attention_chunks(
    q_ptr, k_ptr, v_ptr, mask_ptr, m_ptr, l_ptr, total_ptr,
    q_strides, k_strides, v_strides, mask_strides, sizes, scale, kv_heads, chunk,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, D: tl.constexpr, D_V: tl.constexpr,
):  # fmt: skip
    """Store m, l and the total of one chunk of keys, for every query that shares those keys."""
    heads, group, queries, keys, d, d_v = sizes
    kv_place = coordinates(tl.program_id(0), kv_heads)
    k_head = matrix(k_ptr, k_strides, kv_place, keys, d)
    v_head = matrix(v_ptr, v_strides, kv_place, keys, d_v)

    # The heads of a group are stacked in one tile, so each key is read once for all of them.
    # Rows to spare repeat the last head, and are not stored.
    stacked = tl.arange(0, BLOCK_Q)[:, None]
    member, query = tl.minimum(stacked // queries, group - 1), stacked % queries
    place = (kv_place[0] * group + member,) + kv_place[1:]
    column = tl.arange(0, D)[None, :]
    at = query.to(tl.int64) * q_strides[1] + column.to(tl.int64) * q_strides[0]
    q = tl.load(head_start(q_ptr, q_strides, place) + at, column < d, other=0)
    if mask_ptr is not None:
        mask_ptr = head_start(mask_ptr, mask_strides, place)

    m, l = tl.full((BLOCK_Q,), float("-inf"), tl.float32), tl.zeros((BLOCK_Q,), tl.float32)
    total = tl.zeros((BLOCK_Q, D_V), tl.float32)
    first = tl.program_id(1) * chunk
    for start in range(first, first + tl.minimum(chunk, keys - first), BLOCK_K):
        key = start + tl.arange(0, BLOCK_K)[None, :]
        k = load_tile(k_head, start, BLOCK_K, D)
        v = load_tile(v_head, start, BLOCK_K, D_V)
        s = scores(q, k, scale, query, key, sizes, mask_ptr, mask_strides, False, True)
        m, l, total = update(m, l, total, s, v)

    partial = (head_number(place, heads) * queries + query) * tl.num_programs(1) + tl.program_id(1)
    exists = stacked < group * queries
    tl.store(m_ptr + partial, m[:, None], exists)
    tl.store(l_ptr + partial, l[:, None], exists)
    tl.store(total_ptr + partial * D_V + tl.arange(0, D_V)[None, :], total, exists)


@triton.jit
def attention_merge(
    m_ptr, l_ptr, total_ptr, out_ptr, lse_ptr, residue_ptr, out_strides, sizes, chunks,
    CHUNKS: tl.constexpr, D_V: tl.constexpr,
):  # fmt: skip
    """A program merges one query's chunks: it rescales each to the highest m, and adds them."""
    heads, _, queries, _, _, d_v = sizes
    row = tl.program_id(0)
    chunk = tl.arange(0, CHUNKS)[:, None]
    partial, exists = row.to(tl.int64) * chunks + chunk, chunk < chunks
    chunk_m = tl.load(m_ptr + partial, exists, other=float("-inf"))
    chunk_l = tl.load(l_ptr + partial, exists, other=0)
    chunk_total = tl.load(total_ptr + partial * D_V + tl.arange(0, D_V)[None, :], exists, other=0)

    m = tl.max(chunk_m, axis=0)
    rescale = tl.exp2(chunk_m - shift_for(m)[None, :])
    l = tl.sum(chunk_l * rescale, axis=0)
    total = tl.sum(chunk_total * rescale, axis=0, keep_dims=True)

    out = finish(m, l, total, lse_ptr, residue_ptr, row + tl.arange(0, 1), None)
    place = coordinates(row // queries, heads)
    store_tile(matrix(out_ptr, out_strides, place, queries, d_v), row % queries, out)
