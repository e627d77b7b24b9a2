/* GCU, and grad times its slope, in fp32 and bf16, plain or matched. These must keep up with ReLU. */

#define WORDS 16           /* The widest vector holds this many 32-bit words. */
#define GROUP (4 * WORDS)  /* Four vectors are computed together, as a group. This is the largest one. */
#define STRETCH 1024       /* This many elements lie between two looks for far inputs. */
#define AHEAD 2048         /* Prefetch this many bytes ahead, as the hardware's prefetcher stops at each page. */
#define LONG_RUN 32        /* From this many elements of a channel in a row, groups end where runs do. */
#define TILE 256           /* The table of constants has a tile for this many elements: see make_table. */
#define TILE_ROW (TILE + GROUP)
#define PI 3.14159265358979324

enum { A, B, C, D }; /* the rows of the constants */

/* Each combination gets a loop of its own, without branches, because the compiler sees these as constants. */
typedef struct {
    int words, fused, bf16, backward; /* `words` fill a vector. */
    enum { PLAIN, BY_RUN, BY_TABLE } matched;
} Case;

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* To nearest, with ties away from zero. A NaN survives: those that arise here have no bits in their low half. */
INLINE uint32_t rounded_to_bf16(float value) { return (bits_of(value) + 0x8000) & 0xffff0000; }

/* A group is four lanes j of elements i, and each statement is done for all four before the next. One polynomial
 * alone would leave the processor waiting for each of its steps. As a loop, EACH would keep GCC from vectorising. */
#define EACH(statement)                                                                                  \
    do {                                                                                                 \
        { const int j = 0; statement; }                                                                  \
        { const int j = 1; statement; }                                                                  \
        { const int j = 2; statement; }                                                                  \
        { const int j = 3; statement; }                                                                  \
    } while (0)

/* A word holds one fp32 element, or two in bf16. Those two go to different lanes, which needs no shuffle. */
#define LOW_HALF PY_BIG_ENDIAN
#define WORD_OF(j) (((j) >> is.bf16) * is.words + i)

/* A tile has the rows a, b, c and d for each element of a word. */
#define ROW_START(element, row, bf16) ((4 * (element) + (row)) * (TILE_ROW >> (bf16)))

INLINE float load(const char *group, int i, int j, Case is) {
    uint32_t word;
    memcpy(&word, group + 4 * WORD_OF(j), sizeof word);
    return float_of(!is.bf16 ? word : j % 2 == LOW_HALF ? word << 16 : word & 0xffff0000);
}

INLINE void store(const float lanes[4], char *group, int i, int j, Case is) {
    uint32_t word = is.bf16 ? rounded_to_bf16(lanes[j / 2 * 2 + LOW_HALF]) >> 16 |
                                  rounded_to_bf16(lanes[j / 2 * 2 + !LOW_HALF])
                            : bits_of(lanes[j]);
    if (!is.bf16 || j % 2)
        memcpy(group + 4 * WORD_OF(j), &word, sizeof word);
}

#define MAD(a, b, c) (is.fused ? fmaf(a, b, c) : (a) * (b) + (c))
#define HORNER(sum, coefficient) EACH(sum[j] = MAD(sum[j], r2[j], (float)(coefficient)))
#define ROUNDER 12582912.0f /* Adding 1.5·2²³ rounds to an integer, and leaves its parity in the last bit. */
/* The loops count STEPS to a half turn. Then a whole number of half turns has FAR_BITS in its exponent just if it
 * is 2048 or more, which is a little short of FAR, or isn't finite. So a single OR looks for far inputs. */
#define STEPS 64
#define FAR_BITS 0x38000000

/* The results are right for |z| ≤ FAR. `seen` gathers the bits that show whether all were. */
INLINE void compute_group(const char *__restrict x, const char *__restrict grad, char *__restrict out,
                          const float *__restrict constants, uint32_t *__restrict seen, Case is) {
#define CONSTANT(row) constants[is.matched == BY_TABLE ? ROW_START(j & is.bf16, row, is.bf16) + WORD_OF(j) : row]
#pragma GCC unroll 1
    for (int i = 0; i < is.words; i++) {
        float z[4], shifted[4], k[4], r[4], r2[4], cosine[4], sine[4], factor[4], result[4];
        EACH(z[j] = load(x, i, j, is));
        /* z = kπ + r with |r| ≤ π/2. k is in steps, and so are a matched z and its r: see constant_of. */
        if (is.matched)
            EACH(z[j] = MAD(CONSTANT(A), z[j], CONSTANT(B)));
        EACH(shifted[j] = is.matched ? z[j] + STEPS * ROUNDER : MAD(z[j], (float)(STEPS / PI), STEPS * ROUNDER));
        EACH(k[j] = shifted[j] - STEPS * ROUNDER);
        EACH(seen[i] |= bits_of(k[j]));
        if (is.matched)
            EACH(r[j] = z[j] - k[j]);
        else if (is.bf16)
            EACH(r[j] = MAD(k[j], (float)(-PI / STEPS), z[j]));
        else if (is.fused) { /* π comes in pieces, so that the products with k lose nothing. */
            EACH(r[j] = fmaf(k[j], -3.14159274f / STEPS, z[j]));
            EACH(r[j] = fmaf(k[j], 8.74227801e-8f / STEPS, r[j]));
        } else
            EACH(r[j] = z[j] - k[j] * (3.140625f / STEPS) - k[j] * (9.67502594e-4f / STEPS) -
                        k[j] * (1.50995799e-7f / STEPS));
        EACH(r2[j] = r[j] * r[j]);
        if (is.backward)
            EACH(r[j] *= z[j]);
        /* An odd k turns the sign of the cosine and of the sine. */
        EACH(factor[j] = is.backward ? load(grad, i, j, is) : z[j]);
        EACH(factor[j] = float_of(bits_of(factor[j]) ^ bits_of(shifted[j]) << 31));
        if (is.matched)
            EACH(factor[j] *= CONSTANT(C));

        /* Minimax polynomials in r² for cos r and for sin(r)/r. Those for bf16 are within 4e-5 and 1.1e-4, relative.
         * The others are within 6e-8 and 5e-9. A matched value needs them, as adding d may cancel its leading digits. */
        const double unit = is.matched ? PI * PI / (STEPS * STEPS) : 1, unit2 = unit * unit;
        if (is.bf16 && (is.backward || !is.matched)) {
            EACH(cosine[j] = -1.24760521e-3 * unit2 * unit);
            HORNER(cosine, 4.14014807e-2 * unit2);
            HORNER(cosine, -4.99843287e-1 * unit);
            HORNER(cosine, 1);
            EACH(sine[j] = 7.60289516e-3 * unit2 * unit);
            HORNER(sine, -1.65960100e-1 * unit2);
            HORNER(sine, 9.99891818e-1 * unit);
        } else {
            EACH(cosine[j] = 2.31903414e-5 * unit2 * unit2);
            HORNER(cosine, -1.38557598e-3 * unit2 * unit);
            HORNER(cosine, 4.16639671e-2 * unit2);
            HORNER(cosine, -0.499999315 * unit);
            HORNER(cosine, 1);
            EACH(sine[j] = 2.59966259e-6 * unit2 * unit2 * unit);
            HORNER(sine, -1.98064386e-4 * unit2 * unit2);
            HORNER(sine, 8.33301526e-3 * unit2 * unit);
            HORNER(sine, -0.166666567 * unit2);
            HORNER(sine, unit);
        }
        EACH(result[j] = is.backward ? MAD(-r[j], sine[j], cosine[j]) : cosine[j]);
        EACH(result[j] = is.matched && !is.backward ? MAD(factor[j], result[j], CONSTANT(D)) : factor[j] * result[j]);
        EACH(store(result, out, i, j, is));
    }
}

/* The loops measure z in steps, so a and b are scaled up, and c down. For the slope, a·c takes c's place.
 * A NaN comes out as one that survives the rounding to bf16. */
INLINE float constant_of(const Job *job, int row, Py_ssize_t channel) {
    const float *column = job->constants + channel;
    double scale = row <= B ? STEPS / PI : row == D ? 1 : job->grad ? column[A * job->channels] : PI / STEPS;
    float constant = (float)(column[row * job->channels] * scale);
    return constant == constant ? constant : float_of(0x7fc00000);
}

/* Spell out the constants of the first elements, so that a group reads its own side by side. They repeat after
 * `period` elements, which is even and at least a group. The table is cut into tiles, so that the compiler knows
 * how far apart the rows lie, and each tile goes on for a group more. Returns the memory to free, or NULL. */
static void *make_table(Job *job) {
    const Py_ssize_t cycle = job->channels * job->run * (1 + job->channels * job->run % 2);
    const int bf16 = job->type == BF16;
    job->period = (GROUP + cycle - 1) / cycle * cycle;
    char *memory = malloc(sizeof(float) * 4 * TILE_ROW * (job->period / TILE + 1) + 64);
    if (!memory)
        return NULL;
    job->table = (float *)(memory + 64 - (uintptr_t)memory % 64); /* Rows that start on a cache line load faster. */
    for (Py_ssize_t first = 0; first < job->period; first += TILE) {
        float *tile = job->table + first / TILE * 4 * TILE_ROW;
        Py_ssize_t channel = first / job->run % job->channels, left = job->run - first % job->run;
        for (int i = 0; i < TILE_ROW && first + i < job->period + GROUP; i++) {
            for (int row = 0; row < 4; row++)
                tile[ROW_START(i & bf16, row, bf16) + (i >> bf16)] = constant_of(job, row, channel);
            if (!--left) {
                left = job->run;
                channel = channel + 1 < job->channels ? channel + 1 : 0;
            }
        }
    }
    return memory;
}

static float element(const Job *job, const char *array, Py_ssize_t i) {
    return job->type == BF16 ? float_of((uint32_t)((const uint16_t *)array)[i] << 16) : ((const float *)array)[i];
}

/* Compute again, with libm, the elements whose z is far. */
static void mend_far(const Job *job, Py_ssize_t begin, Py_ssize_t end) {
    for (Py_ssize_t i = begin; i < end; i++) {
        float row[4] = {1, 0, 1, 0};
        for (int r = 0; job->constants && r < 4; r++)
            row[r] = job->constants[r * job->channels + i / job->run % job->channels];
        float z = row[A] * element(job, job->x, i) + row[B];
        if (!(fabsf(z) > FAR))
            continue;
        float result = job->grad ? row[A] * row[C] * element(job, job->grad, i) * (cosf(z) - z * sinf(z))
                                 : row[C] * (z * cosf(z)) + row[D];
        if (job->type == BF16)
            ((uint16_t *)job->out)[i] = result == result ? rounded_to_bf16(result) >> 16 : 0x7fc0;
        else
            ((float *)job->out)[i] = result;
    }
}

/* `begin` is even. */
INLINE void compute_span(const Job *job, Py_ssize_t begin, Py_ssize_t end, Case is) {
    const Py_ssize_t size = is.bf16 ? 2 : 4, group = 4 * is.words, period = job->period;
    const char *const all_x = job->x, *const all_grad = job->grad;
    char *const all_out = job->out;
    const float *const table = job->table;
    size_t place = is.matched == BY_TABLE ? begin % period : 0;
    Py_ssize_t channel = is.matched == BY_RUN ? begin / job->run % job->channels : 0;
    Py_ssize_t run_end = is.matched == BY_RUN ? (begin / job->run + 1) * job->run : end;
    while (begin < end) {
        /* A stretch lies within one run. Its last group may spill into the next, which then overwrites that. */
        Py_ssize_t stop = begin + STRETCH < run_end ? begin + STRETCH : run_end;
        stop = stop < end ? stop : end;
        float of_run[4];
        for (int row = 0; is.matched == BY_RUN && row < 4; row++)
            of_run[row] = constant_of(job, row, channel);
        uint32_t seen[WORDS] = {0}, seen_in_all = 0;
        for (Py_ssize_t start = begin; start < stop; start += group) {
            const char *x = all_x + start * size, *grad = is.backward ? all_grad + start * size : NULL;
            char *out = all_out + start * size;
            for (int line = AHEAD; line < AHEAD + group * size; line += 64) {
                PREFETCH((uintptr_t)x + line);
                PREFETCH((uintptr_t)out + line);
                if (is.backward)
                    PREFETCH((uintptr_t)grad + line);
            }
            /* Past `end` nothing may be touched, so there the group is computed in a copy, padded with zeros. */
            float last_x[GROUP], last_grad[GROUP], last_out[GROUP];
            const int is_last = start + group > end;
            if (RARELY(is_last)) {
                x = memcpy(memset(last_x, 0, sizeof last_x), x, (end - start) * size);
                if (is.backward)
                    grad = memcpy(memset(last_grad, 0, sizeof last_grad), grad, (end - start) * size);
                out = (char *)last_out;
            }
            const size_t in_table = place / TILE * 4 * TILE_ROW + (place % TILE >> is.bf16);
            compute_group(x, grad, out, is.matched == BY_TABLE ? table + in_table : of_run, seen, is);
            if (RARELY(is_last))
                memcpy(all_out + start * size, last_out, (end - start) * size);
            if (is.matched == BY_TABLE)
                place += place + group < (size_t)period ? group : group - period;
        }
#pragma GCC unroll 1
        for (int i = 0; i < is.words; i++)
            seen_in_all |= seen[i];
        if (RARELY(seen_in_all & FAR_BITS))
            mend_far(job, begin, stop);
        begin = stop;
        if (is.matched == BY_RUN && stop == run_end) {
            run_end += job->run;
            channel = channel + 1 < job->channels ? channel + 1 : 0;
        }
    }
}

#define EITHER_MATCHING(...)                                                                             \
    (job->table       ? compute_span(job, begin, end, (Case){__VA_ARGS__, BY_TABLE})                     \
     : job->constants ? compute_span(job, begin, end, (Case){__VA_ARGS__, BY_RUN})                       \
                      : compute_span(job, begin, end, (Case){__VA_ARGS__, PLAIN}))
#define EITHER_PASS(bf16) \
    (job->grad ? EITHER_MATCHING(words, fused, bf16, 1) : EITHER_MATCHING(words, fused, bf16, 0))

INLINE void gcu_span(const Job *job, Py_ssize_t begin, Py_ssize_t end, int words, int fused) {
    job->type == BF16 ? EITHER_PASS(1) : EITHER_PASS(0);
}

#undef MAD
